"""Keep results on disk, and resume them."""
