"""The ways back from tables to plain torch."""
