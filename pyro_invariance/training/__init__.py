"""The search for the most predictive invariant model, by autograd."""
