"""Statistics that several methods share. Nothing here knows about Pyro or networks."""
