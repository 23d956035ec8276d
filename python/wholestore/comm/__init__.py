"""Starting a job, and the agreement and transfers between its ranks."""
