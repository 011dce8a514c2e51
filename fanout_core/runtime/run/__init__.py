"""One run of a handler: its steps, its timeout and how it ends."""
