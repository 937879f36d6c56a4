"""The nearest-centre search. `centers.py` is the way in."""
