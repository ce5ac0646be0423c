"""The proof checker. It reads the rules off the cell for itself and shares nothing with the search.

It takes the cell's meaning as given: its unpacked form, the primitives' records, and what a reshape
does to coordinates. To trust a verdict, one need only read this folder.
"""
