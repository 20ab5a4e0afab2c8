"""The search over subsets of covariates, and the tests of invariance that it can use."""
