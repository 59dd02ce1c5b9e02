"""Writing a model for other programs."""
