"""Code for chunk programs, whose values are small matrices in a task's own memory."""
