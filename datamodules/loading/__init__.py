"""Runs a plan: workers, cursor, device and cache."""
