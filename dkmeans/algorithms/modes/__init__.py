"""k-modes and k-prototypes, for tables with categories."""
