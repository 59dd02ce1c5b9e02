"""The loss of each token of a text, for validation, `eval` and `score`."""
