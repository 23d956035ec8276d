"""The steps of `save`."""
