"""A step takes a table and gives a table."""
