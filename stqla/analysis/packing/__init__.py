"""Writes packed cells out block by block, so that no join or split can hide a weakness."""
