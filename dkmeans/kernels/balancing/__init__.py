"""Loops for clusters of limited size."""
