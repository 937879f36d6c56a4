"""Choosing the number of clusters, and understanding the clusters found."""
