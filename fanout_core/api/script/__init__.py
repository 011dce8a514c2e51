"""Running a task in the calling program, and showing it to a person there."""
