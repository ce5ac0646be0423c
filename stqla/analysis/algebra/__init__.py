"""Formulas for one coordinate of a loop: its closed form, and bounds on its gradient."""
