"""Any input as row blocks, and passes over them. Nothing here knows of k-means."""
