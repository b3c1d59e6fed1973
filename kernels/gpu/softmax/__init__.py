"""Softmax along contiguous rows, and its gradient. `plan` chooses between two kinds of kernel:

in registers   a program holds whole rows
split          many programs share a row, and each holds a segment
"""
