"""Arrays, frames, rasters and files as `Blocks`. `dispatch.py` is the way in."""
