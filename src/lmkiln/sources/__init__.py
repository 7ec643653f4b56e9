"""Resolving and fetching whatever lies outside."""
