"""Updating a table's rows, with a row optimizer or one of torch's."""
