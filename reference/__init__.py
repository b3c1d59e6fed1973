"""Short, slow, plainly right definitions. They share no code with the kernels."""
