"""Turns a step program into a plan: its passes, and the memory between them."""
