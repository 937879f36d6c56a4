"""The parts of run.py: rows, jobs, the clock and the report."""
