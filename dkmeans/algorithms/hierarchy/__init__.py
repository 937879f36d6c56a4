"""Trees of clusters, made by splitting or by merging."""
