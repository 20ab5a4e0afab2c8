"""Among all invariant models, choose the most predictive one."""

from pyro_invariance import zoo
from pyro_invariance.estimators.control_function.estimator import ControlFunction
from pyro_invariance.estimators.hsicx.estimator import HSICX
from pyro_invariance.estimators.kinetics import CausalKinetiX, KineticModel
from pyro_invariance.estimators.linear.anchor import AnchorRegression
from pyro_invariance.estimators.linear.kclass import KClass
from pyro_invariance.estimators.linear.pulse import PULSE
from pyro_invariance.estimators.nile.estimator import NILE
from pyro_invariance.estimators.scoring import worst_environment_error, worst_environment_scorer
from pyro_invariance.estimators.subsets.gof import CausalGOF, causal_gof
from pyro_invariance.estimators.subsets.policy import InvariantPolicy
from pyro_invariance.estimators.subsets.sets import InvariantSets
from pyro_invariance.estimators.time_series import TimeSeriesIV
from pyro_invariance.estimators.time_series.staircase import VARIdentification, identify_var
from pyro_invariance.evaluation.comparison import Comparison, compare
from pyro_invariance.evaluation.shift_robust import ShiftRobustClassifier, ShiftRobustRegressor
from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.penalties.criterion import hsic, hsic_test
from pyro_invariance.penalties.hsic import HSICPenalty
from pyro_invariance.penalties.kernel_moment import KernelMomentPenalty
from pyro_invariance.penalties.moment import MomentPenalty
from pyro_invariance.report.coefficients import plot_conf_sets
from pyro_invariance.report.figures import plot_risk
from pyro_invariance.report.residuals import plot_residuals
from pyro_invariance.scm.factor import invariance_factor
from pyro_invariance.scm.figure import plot_graph
from pyro_invariance.scm.identify import Identification, identify
from pyro_invariance.scm.interventions import Mechanism
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.risk import Risk
from pyro_invariance.stats.intervals import Effect
from pyro_invariance.stats.linear.diagnosis import Diagnosis, diagnose
from pyro_invariance.stats.linear.first_stage import FirstStageRegression
from pyro_invariance.stats.null_law import InvarianceTest
from pyro_invariance.stats.outcomes import (
    LowPowerWarning,
    NotConvergedWarning,
    NotIdentifiedWarning,
    NotInvariantWarning,
    WorseThanConstantWarning,
)
from pyro_invariance.stats.price import Price
from pyro_invariance.storage.files import load, save
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.monitor import TrainingStep
from pyro_invariance.training.trainer import Trainer
from pyro_invariance.training.whole.fit import ModelFit

__version__ = "0.3.0"

__all__ = [
    "HSICX",
    "NILE",
    "PULSE",
    "SCM",
    "AnchorRegression",
    "BoundPenalty",
    "CausalGOF",
    "CausalKinetiX",
    "Comparison",
    "ControlFunction",
    "Diagnosis",
    "Effect",
    "FirstStageRegression",
    "Fit",
    "HSICPenalty",
    "Identification",
    "InvarianceTest",
    "InvariantPolicy",
    "InvariantSets",
    "KClass",
    "KernelMomentPenalty",
    "KineticModel",
    "LowPowerWarning",
    "Mechanism",
    "ModelFit",
    "MomentPenalty",
    "NotConvergedWarning",
    "NotIdentifiedWarning",
    "NotInvariantWarning",
    "Penalty",
    "Price",
    "Risk",
    "ShiftRobustClassifier",
    "ShiftRobustRegressor",
    "TimeSeriesIV",
    "Trainer",
    "TrainingStep",
    "VARIdentification",
    "WorseThanConstantWarning",
    "causal_gof",
    "compare",
    "diagnose",
    "hsic",
    "hsic_test",
    "identify",
    "identify_var",
    "invariance_factor",
    "load",
    "plot_conf_sets",
    "plot_graph",
    "plot_residuals",
    "plot_risk",
    "save",
    "worst_environment_error",
    "worst_environment_scorer",
    "zoo",
]
