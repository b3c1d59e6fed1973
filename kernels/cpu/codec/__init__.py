"""The MXFP4 codec."""
