"""An exact GEMM for any pair of block formats and narrow floats.

A task decodes its rows of A and B a *chunk* of K at a time, and takes dot products along K. It
uses the cheapest of three accumulators that provably loses nothing:

- `integers`: FP4 times a scale is a small integer, in units of its row's smallest scale. Where all
  of a task's rows fit int16, the products are added in int32.
- `floats`: every value, and every product of two, is exact in float64. A row's *reach* is its norm
  over a *quantum* that divides all its values. No partial sum exceeds the product of two norms, so
  where the product of two reaches is below 2^53, no addition has rounded.
- `wide`: the other outputs are summed again, without rounding, into limbs.

A float32 scale has too many bits to go into its values, so it is a *late scale*, which `late`
applies to the sum of each segment of K.

The format is read at run time, so one compiled kernel serves every pair.
"""
