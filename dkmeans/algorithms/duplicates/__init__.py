"""Near duplicates: sketch every row, pair the sketches that are close, and measure those pairs."""
