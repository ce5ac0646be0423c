"""One folder for each thing that a cell compiles to."""
