"""The workbench's own benchmarks, which `workbench bench` runs. Each fills in a `Scorecard`."""
