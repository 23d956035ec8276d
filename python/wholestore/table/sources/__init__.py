"""The layers that a read passes: a mapping or an exchange, a cache, and the decoding."""
