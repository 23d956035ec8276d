"""The `wholestore` command."""
