"""The loops of a Numba function: their vector widths, LLVM's reasons, and widths chosen by hand.

Numba has no public way to ask any of this, so every use of its compiler's private API is here.
"""
