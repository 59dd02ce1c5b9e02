"""Continuing prompts, and the memory of what came before them."""
