"""Embedding tables as torch modules."""
