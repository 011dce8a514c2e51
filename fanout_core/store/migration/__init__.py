"""The schema: checking its revision, draining the workers of an older one, and migrating."""
