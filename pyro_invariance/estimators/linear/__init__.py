"""The linear family: K-class estimators, anchor regression and PULSE."""
