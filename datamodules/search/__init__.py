"""Finds the neighbours of embeddings."""
