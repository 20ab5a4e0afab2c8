"""NILE: the most predictive invariant spline."""
