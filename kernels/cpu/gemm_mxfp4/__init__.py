"""An exact MXFP4 GEMM on small integers.

Twice an E2M1 value is an integer from -12 to 12, so the dot product of two blocks is a small exact
integer, which the CPU's byte instructions compute. A scale is a power of two, so it becomes a
*shift*: the block's scale byte less its row's *base*, the smallest in the row. A row's *spread* is
its largest shift. Then

    out[i, j] = unit(a_base[i]) * unit(b_base[j]) * sum of dot << (a_shift + b_shift)

where unit(base) = 2^(base - 128). The sum is an integer. It is kept exactly, and rounded once.

12 << 3 is still a byte. So where spreads are at most 3, as they usually are, the shifts are
*folded* into the packed bytes, and what is left is a plain int8 product.

`plan` launches `packing.pack_a` and `multiply.multiply`, or for a few rows `thin.multiply_thin`
alone, on a table of `strips`. `layout` has a picture of what they pack. B is packed once
for each strip, which has up to 512 rows with AVX2. Batches and ragged groups are only more strips.
"""
