"""Code for streams: one thread, weights that never change, and a state that stays in place."""
