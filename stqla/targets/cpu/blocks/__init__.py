"""Code for chunk programs, whose values are *blocks*: small matrices in a task's own memory.

head        narrows a chunk program to what one task does
task        walks a task through the chunks of a window, forwards or backwards
arrange     rewrites one chunk's values as products, copies and coordinatewise work
jobs        puts those in order, and has `tiles`, `strided` and `nest` write them
"""
