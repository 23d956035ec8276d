"""The steps of `load` and `open`."""
