"""The parts of `workbench report`. They need the notebook packages."""
