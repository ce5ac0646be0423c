"""Lays rows of the batch across the lanes of a vector, where a cell's own axes would waste them."""
