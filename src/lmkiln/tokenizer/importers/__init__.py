"""One module for each format that a tokenizer is published in."""
