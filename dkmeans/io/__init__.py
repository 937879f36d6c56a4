"""The edges: what users pass in, and the files that they get out."""
