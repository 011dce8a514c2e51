"""Giving a task its items: by a call, a schedule, an upload, a parent item or an edit."""
