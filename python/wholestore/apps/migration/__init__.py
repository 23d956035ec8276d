"""All that the commands know of the runs and the converted folders of release 0.1."""
