"""k-means: seedings, the default search, Lloyd and mini-batches."""
