"""Thin wrappers of the C++ core. They trust their callers to pass contiguous, sized tensors."""
