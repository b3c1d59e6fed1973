"""The block formats' codec."""
