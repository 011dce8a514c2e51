"""The app that Fanout ships, `fanout_workers:app`. Start reading at jobs.py."""

from .jobs import app, extract_documents, synthetic

__all__ = ["app", "extract_documents", "synthetic"]
