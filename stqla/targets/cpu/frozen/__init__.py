"""Code for streams: one thread, weights that never change, and a state that stays in place.

It is the CPU's ordinary code, but for two things. Its products read matrices that were packed once
(`matrices`, `routines`, `products`), and its long delay lines outlast a call (`lines`).
"""
