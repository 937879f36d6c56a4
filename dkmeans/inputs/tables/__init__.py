"""Tables of any format, as Arrow batches: their columns, their vectors and their `Blocks`."""
