"""Who owns an id, and which slot holds its row: for a range of ids, and for any 64-bit keys."""
