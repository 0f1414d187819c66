"""Bytes from folders, archives and URLs."""
