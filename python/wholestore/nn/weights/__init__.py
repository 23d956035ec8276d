"""A table as a Parameter, and its gradient."""
