"""The numbers that steer a fit, each with its reason. They were chosen on the tuning seeds of the random designs."""

FEW_PARAMETERS = 16
"""Up to this many parameters cannot memorise rows, and get no prior."""
MOST_PARAMETERS = 2048
"""A Gauss-Newton round costs the rows times the square of the parameters. Past this many, L-BFGS alone is faster."""
MOST_PASSES = 64
"""Each parameter outside a linear layer costs such a round a pass over the rows."""
MOST_EPOCHS = 2000
"""For one weight, unless the user says otherwise."""
ROUND_STEPS = 8
"""The steps of L-BFGS between two linearisations, which cost about as much as one of those."""
TUNED_ROUNDS = range(3, 30)
"""The rounds in which the evidence sets a prior. Earlier, it would take a new network for a line and keep it one."""
NEGLIGIBLE_GAIN = 3.0
"""In chi-square units for a round. Following a network further made fits slower and no better."""
FAR_OFF = 20.0
"""In chi-square units for each parameter: a gain on a sample of the rows that chance cannot explain."""

DECAYS = (0.3, 1.25, 5.0, 20.0, 80.0)
"""The weight decays that held-out rows choose from. The weakest comes first, since decay kills units for good."""
BIAS_SCALE = 3.0
"""How much wider a bias's prior is than a weight's: it must reach the edge of standardised data."""
VARIANCE_RANGE = (1e-4, 4.0)
"""Of a learnt prior. Below it a layer could not recover; above it, large weights cancel and slow the solver."""
LEAST_DETERMINED = 0.3
"""An input is switched off if the data determine less than this share of one of its weights."""
REVIVAL_SCORE = 4.0
"""It is switched on again if the squared gradient of its weights is this many times what chance gives."""

MOVED_LEVEL = 0.01
"""Shared among the predictors' tests. One that is wrongly taken as moved loses what least squares says about it."""
MOST_MOVED = 24
"""Each moved predictor gets a first stage of its own. More are reduced to their canonical variates."""
TRUSTED_ROWS = 5000
"""Past this many, the allowance counts for fewer rows than there are, so that its model cannot keep a bias alive."""

MOST_TIES = 0.01
"""If more of the pairs of rows tie in y, it has few values or an atom, and its noise cannot be independent."""
MOST_ENVIRONMENTS = 32
"""A classifier takes a lone instrument with up to so many values for labels, whose order means nothing."""
CLASSIFIER_ROWS = 16
"""A classifier's loss counts for so many. A shortcut saves so much loss that more would pay for some miscalibration."""
WEIGHT_FACTOR = 8
"""Between two fits of a path: each is still a good start for the next."""
CLEAR_LEVEL = 0.001
"""A p-value below this is no accident of the level. It is asked for where a wrong verdict would cost the estimate."""
DECISIVE_LEVEL = 1e-12
"""If a sample of the rows rejects at this level, all rows would too, and are not asked."""
INFLATION = 1.25
"""Losses that differ by this factor differ for a reason: between two fits, or between training and held-out rows."""
EXACT_FIT = 1e-5
"""A residual below this share of the response's spread is rounding error, which says nothing about invariance."""
