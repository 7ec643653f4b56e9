"""The recipe's schema, and how files and overrides merge."""
