"""A loss says how well a prediction fits, and which residual must be invariant. Each kind has a file."""
