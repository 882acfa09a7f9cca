"""Data access layer: contains every SQL statement."""
