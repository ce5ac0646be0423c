"""The step program, its verifier, and the passes from one program to another."""
