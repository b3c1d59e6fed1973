"""The checks that run beside a kernel, and around its launch."""
