"""What the exact GEMMs share: the ranges of scales, wide sums, the epilogue and the store."""
