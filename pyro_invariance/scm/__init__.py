"""The Pyro layer: simulating, intervening on and reading structural causal models."""
