"""An interpreter of PTX and AMDGCN, which runs many threads at once as NumPy arrays.

It knows registers and nothing of Triton. It shares no arithmetic with `operations`, so the tests
can run the compiler's own PTX on it, and hold those operations to the result.
"""
