"""Artifacts, kept under keys made from their inputs."""
