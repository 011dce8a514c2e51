"""A task's results as a table: in a frame, in a notebook, and beside known answers."""
