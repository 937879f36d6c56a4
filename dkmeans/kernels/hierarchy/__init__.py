"""The loops of bisecting k-means."""
