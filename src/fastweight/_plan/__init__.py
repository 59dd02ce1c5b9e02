"""Deciding a run: its model, length, rates and memory, and what a resume may change."""
