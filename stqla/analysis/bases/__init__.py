"""Decides whether a cell is consistent: the typing rules, and the search for gates."""
