"""Control functions: regression given what the instruments leave unexplained of X."""
