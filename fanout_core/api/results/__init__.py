"""What is read from a task, and checked, besides its items."""
