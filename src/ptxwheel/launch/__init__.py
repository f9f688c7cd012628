"""Calling the functions of a loaded module with Python values."""
