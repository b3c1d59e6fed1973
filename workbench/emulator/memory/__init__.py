"""The memory that a launch may touch, and the path that every load, store and atomic takes."""
