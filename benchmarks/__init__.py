"""Speed and memory, through the public API, as ratios to a peer within one run."""
