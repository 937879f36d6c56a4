"""Approximate steps on packed rows: all that the default search does for each batch."""
