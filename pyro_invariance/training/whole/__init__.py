"""Learning every equation of a Pyro model at once."""
