"""Train a test-time-training language model on your own text."""
