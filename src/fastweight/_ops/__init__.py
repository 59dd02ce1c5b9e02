"""Tensor operations. One with several forms has a folder, and `forms.py` picks among them."""
