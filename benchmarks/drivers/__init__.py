"""The same job written for each system. A driver runs in that system's own environment."""
