"""The mixers side by side, as docs/comparison.md shows them."""
