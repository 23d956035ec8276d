"""Of WholeGraph's bindings, what its callers use."""
