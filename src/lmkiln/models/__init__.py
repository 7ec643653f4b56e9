"""Building, loading and exporting models, and the loss of a batch."""
