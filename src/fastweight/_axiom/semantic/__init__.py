"""`train-semantic`, which stands in for Axiom's own trainer."""
