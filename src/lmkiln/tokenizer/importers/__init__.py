"""An importer for each format of tokenizer."""
