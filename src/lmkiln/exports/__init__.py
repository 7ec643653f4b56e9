"""Prepared data in the formats of other trainers."""
