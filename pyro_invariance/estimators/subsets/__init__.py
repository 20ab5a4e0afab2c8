"""Invariance across environments: of one fit, of sets of predictors, and of policies."""
