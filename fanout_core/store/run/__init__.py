"""What a worker reads and writes for its runs."""
