"""Every SQL statement, with one named function for each transition. The lock order is in the first migration."""
