"""Batches of seeds, sampled and joined with their features."""
