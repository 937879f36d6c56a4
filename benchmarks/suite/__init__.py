"""The parts of `everything.py`: its data, jobs, measuring and report."""
