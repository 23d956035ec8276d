"""`install()` puts this folder on the path."""
