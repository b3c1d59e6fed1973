"""Which lane holds what, and what a cast or a load of that costs."""
