"""Among all invariant models, choose the most predictive one."""

from pyro_invariance import zoo
from pyro_invariance.estimators.hsicx import HSICX
from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.penalties.hsic import hsic, hsic_test
from pyro_invariance.penalties.independence import HSICPenalty
from pyro_invariance.penalties.moment import MomentPenalty
from pyro_invariance.report.figures import plot_risk
from pyro_invariance.scm.factor import invariance_factor
from pyro_invariance.scm.interventions import Mechanism
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.risk import Risk
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.outcomes import NotConvergedWarning, NotIdentifiedWarning, NotInvariantWarning
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "HSICX",
    "SCM",
    "BoundPenalty",
    "Fit",
    "HSICPenalty",
    "InvarianceTest",
    "Mechanism",
    "MomentPenalty",
    "NotConvergedWarning",
    "NotIdentifiedWarning",
    "NotInvariantWarning",
    "Penalty",
    "Risk",
    "Trainer",
    "hsic",
    "hsic_test",
    "invariance_factor",
    "plot_risk",
    "zoo",
]
