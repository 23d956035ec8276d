"""Lookups under torch.compile."""
