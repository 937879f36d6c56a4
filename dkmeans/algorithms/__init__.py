"""The clustering methods, as plain functions over a `Runner`."""
