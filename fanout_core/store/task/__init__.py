"""What callers write to a task and read from it."""
