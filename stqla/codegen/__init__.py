"""The kernel IR, and the code that writes a sweep in it for any target."""
