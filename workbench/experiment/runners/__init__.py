"""Run cases in another process, or on a cluster."""
