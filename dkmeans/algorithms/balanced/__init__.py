"""Clusters of equal or limited size."""
