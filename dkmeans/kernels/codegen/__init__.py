"""The inner loops that are written with explicit vectors, as Numba intrinsics."""
