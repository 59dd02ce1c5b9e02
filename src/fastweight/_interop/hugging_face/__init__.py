"""Folders that Hugging Face transformers can load."""
