"""Softmax along contiguous rows, and its gradient. `plan` chooses among three kinds of kernel:

in registers   a program reads whole rows once
streaming      a program passes over one row twice
split          many programs share a row, and each passes over a segment twice
"""
