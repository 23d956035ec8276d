"""Array files and checkpoints."""
