"""Differentiable measures of how much a residual depends on the instruments, each with its test."""
