"""A table: its ids, its shards and its codec."""
