"""A first project folder, and the checks of a machine."""
