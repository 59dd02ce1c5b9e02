"""The order in which training meets the tokens: shuffling, sampling and windows."""
