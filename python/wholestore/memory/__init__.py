"""Where a table's rows lie, and how each rank comes to map them."""
