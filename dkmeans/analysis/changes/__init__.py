"""From one model to the next: what changed, and a fit that keeps the numbers."""
