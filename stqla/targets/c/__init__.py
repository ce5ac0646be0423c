"""Writes a trained model as two files of plain C."""
