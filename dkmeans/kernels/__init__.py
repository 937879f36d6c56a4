"""Serial Numba loops over one block of rows. They release the GIL and know nothing of Dask."""
