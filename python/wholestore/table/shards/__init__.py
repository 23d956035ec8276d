"""Where the bytes of a slot lie: in memory, in files that are only read, or on a `Disk`."""
