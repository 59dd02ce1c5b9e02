"""Recall on a frozen Hugging Face model, which is called the base."""
