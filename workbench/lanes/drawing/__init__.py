"""Draw which lane holds what."""
