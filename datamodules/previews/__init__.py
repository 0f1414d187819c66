"""Summaries and pictures of the data."""
