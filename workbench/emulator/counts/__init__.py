"""What a launch moves and computes. Counts give a bound, and never a time."""
