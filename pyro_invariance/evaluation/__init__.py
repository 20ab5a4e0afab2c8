"""Judging and combining estimators on environments that they have not seen."""
