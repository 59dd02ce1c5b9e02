"""The functions behind both the Python API and the commands."""
