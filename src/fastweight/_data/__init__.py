"""Reading text, turning it into tokens, and choosing the order to train on it."""
