"""A lookup in one table or in a set of them, pooled or not."""
