"""Charts of DataFrames, in one style. Nothing here measures."""
