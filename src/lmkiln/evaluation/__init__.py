"""Held-out scores and samples."""
