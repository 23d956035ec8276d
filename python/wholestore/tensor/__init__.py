"""WholeTensor, and the two ways to its rows: directly, or through an exchange."""
