"""Finding files, and a reader for each format."""

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
