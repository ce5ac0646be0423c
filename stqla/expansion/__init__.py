"""Writes out what a cell reuses: imports, functions, instances and `iterate`."""
