"""The loops of k-medoids."""
