"""Workers, caps and limits as a whole, and their upkeep."""
