"""From source files to batches: reading, cleaning, the holdout, templates and tokens."""
