"""Linear instrumental variables: one pass over the rows, then algebra on a small triangle.

Throughout, y, X and Z mean what is left of the response, predictors and instruments once the controls and the
intercept are regressed out. P projects on Z, M = I - P, and r = y - X b.
"""
