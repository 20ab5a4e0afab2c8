"""Instrumental variables for autocorrelated data."""

from pyro_invariance.estimators.time_series.estimator import TimeSeriesIV

__all__ = ["TimeSeriesIV"]
