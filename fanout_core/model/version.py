"""The release's number. pyproject.toml reads it from here, so code that was never installed knows it too."""

VERSION = "0.3.0"
