"""HSIC-X: regression whose residual is independent of the instruments."""
