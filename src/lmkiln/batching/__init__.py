"""The order of examples, and how they are laid out in tensors."""
