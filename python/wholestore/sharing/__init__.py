"""Serving one read-only copy of tables and graphs to all of a user's jobs on a host."""
