"""Effects of a function that was fitted for the causal goal, and their uncertainty."""
