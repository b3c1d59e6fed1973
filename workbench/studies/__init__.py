"""The experiments, tables and charts that the shipped notebooks call. All of it is private."""
