"""Writes outputs, and guards what they may replace."""
