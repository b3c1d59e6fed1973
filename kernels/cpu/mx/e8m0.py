"""The scale byte: s is worth 2^(s - SCALE_BIAS), and the last one is NaN."""

SCALE_BIAS = 127
NAN_SCALE = 255
