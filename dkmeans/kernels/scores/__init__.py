"""The loops behind `metrics`."""
