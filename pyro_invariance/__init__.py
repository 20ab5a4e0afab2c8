from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.penalties.hsic import hsic, hsic_test
from pyro_invariance.penalties.independence import HSICPenalty
from pyro_invariance.penalties.moment import MomentPenalty
