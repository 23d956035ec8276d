"""Graphs held once across the ranks, and sampling from them."""
