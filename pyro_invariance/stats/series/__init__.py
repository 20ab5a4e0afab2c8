"""Instrumental variables for time series: the linear family's algebra on lagged columns, with HAC moments."""
