"""Training, importing, verifying and running tokenizers."""
