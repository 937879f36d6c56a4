"""What leaves the process: label tables, saved models, and connections to clusters."""
