"""The front door of the search."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.seeding import resolve_seed, seeded
from pyro_invariance.inputs.settings import (
    Device,
    as_names,
    require_choice,
    require_count,
    require_number,
)
from pyro_invariance.inputs.streams import working_sample
from pyro_invariance.inputs.table import listed
from pyro_invariance.penalties.base import Penalty
from pyro_invariance.penalties.hsic import HSICPenalty
from pyro_invariance.report.progress import progress_line
from pyro_invariance.rows.shards import Shards
from pyro_invariance.scm.model import SCM
from pyro_invariance.training.conclusion import conclude
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.mechanism import mechanism_of
from pyro_invariance.training.problem import Loss, Parameters, Problem
from pyro_invariance.training.raw_units import standardised_layers
from pyro_invariance.training.regressor import Regressor
from pyro_invariance.training.search import Outcome, Search
from pyro_invariance.training.solvers import FullBatch, Solver, Stepwise


@dataclass
class Trainer:
    """Among the models that a penalty's test accepts, find the one that predicts best.

    It minimises ``loss / loss of a constant + weight * penalty`` for growing weights, each fit starting
    from the last, and returns the fit with the least weight that the test accepts. :class:`HSICPenalty` asks
    for more: its test is lenient in any one direction, so the weight has a floor, and a flexible function is
    fitted under a loss that allows for smooth confounding.

    Parameters
    ----------
    penalty : Penalty
        By default :class:`HSICPenalty`.
    goal : "prediction" or "causal", optional
        "causal" estimates the structural function instead: the weight rises until the loss only breaks
        ties. By default :meth:`fit` predicts and :meth:`fit_scm` is causal.
    alpha : float
        The level of the test.
    weight : "auto" or float
        A number turns the search off.
    device : optional
        Where to train; by default where the data is.
    seed : int or None
        Decides held-out rows, restarts, minibatches and dropout.
    loss : function of (prediction, response), optional
        A non-negative loss per row, or its mean. The default is the squared error.
    optimizer, lr, batch_size : optional
        Any of these replaces full-batch L-BFGS with ``optimizer(parameters, lr=lr)``, by default Adam.
    epochs : int, optional
        The passes over the rows for each weight; by default, until the objective stops falling.
    weight_decay : "auto" or float
        The precision of a Gaussian prior on the parameters. "auto" is chosen on held-out rows for a
        network, and zero for a model that is linear in its parameters or has at most 16.
    standardize : bool
        Train on standardised inputs and response. Turn it off for a network that needs raw values.
    missing : "raise" or "drop"
        What to do with rows that have missing or infinite values.
    progress : bool
        Show a progress line once a fit has taken a few seconds.
    process_group : torch.distributed.ProcessGroup, optional
        Each process passes its own rows, and all get the fit to their union, from the first one's network and seed.

    Examples
    --------
    >>> from pyro_invariance import MomentPenalty
    >>> a, h, e = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0))
    >>> x = a + h
    >>> fit = Trainer(MomentPenalty(), goal="causal").fit(nn.Linear(1, 1), x, 2 * x + h + e, a)
    >>> fit.status, round(float(fit.predict([1.0])[0] - fit.predict([0.0])[0]), 1)
    ('invariant', 2.0)
    """

    penalty: Penalty | None = None
    goal: str | None = None
    alpha: float = 0.05
    weight: float | str = "auto"
    device: Device = None
    seed: int | None = 0
    _: KW_ONLY
    loss: Loss | None = None
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    lr: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    weight_decay: float | str = "auto"
    standardize: bool = True
    missing: str = "raise"
    progress: bool = True
    process_group: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty | None):
            raise ValueError(f"penalty must be an unbound Penalty, such as HSICPenalty(), but got {self.penalty!r}.")
        require_choice("goal", self.goal, (None, "prediction", "causal"))
        require_choice("missing", self.missing, ("raise", "drop"))
        require_number("alpha", self.alpha, below=1)
        for name in ("weight", "weight_decay"):
            if getattr(self, name) != "auto":
                require_number(f'{name}, unless "auto",', getattr(self, name), zero=True)
        if self.lr is not None:
            require_number("lr", self.lr)
        if self.epochs is not None:
            require_count("epochs", self.epochs)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=4)
        if not (self.loss is None or callable(self.loss)):
            raise ValueError(f"loss must be a function of (prediction, response), but got {self.loss!r}.")
        if not (self.optimizer is None or callable(self.optimizer)):
            raise ValueError(
                "optimizer must be a class or a function of the parameters, such as torch.optim.SGD, "
                "since each weight gets a fresh one."
            )
        if self.process_group is not None and (self.batch_size or not (self.penalty is None or self.penalty.has_sums)):
            raise ValueError(
                "process_group needs sums over all rows: leave out batch_size, and give a penalty of your own the "
                "methods sums and from_sums."
            )

    def fit(self, network: nn.Module, X: Any, y: Any, instruments: Any, controls: Any = None) -> Fit:
        """Train a copy of ``network``, which maps X's columns and then the controls to one number per row."""
        data = Dataset.read(
            X, y, instruments, controls, missing=self.missing, device=self.device, group=self.process_group
        )
        return self.fit_dataset(network, data, working_sample(data))

    def fit_dataset(
        self,
        network: nn.Module,
        data: Dataset,
        sample: Dataset,
        features: Callable[[Tensor], Tensor] = lambda rows: rows,
    ) -> Fit:
        """:meth:`fit`, for estimators that have read their data already. The network takes ``features`` of it."""
        row_shape = data.predictors.schema.row_shape
        if row_shape and data.controls is not None:
            raise ValueError(f"Controls cannot be appended to rows of shape {row_shape}. Flatten X first.")
        with self._isolated(data.shards):
            with data.shards.failing_together():
                if not isinstance(network, nn.Module) or not any(p.requires_grad for p in network.parameters()):
                    raise ValueError(f"network must be an nn.Module with trainable parameters, but got {network!r}.")
                design = features(sample.design())
                model = Regressor(network, design, sample.response, row_shape, self.standardize)
                inputs = model.prepare(design)
                _try_network(model, inputs, data)
            _take_first(list(model.parameters()), data.shards)
            update_bn([inputs], model.head)
            tensors: list[Tensor] = [tensor for tensor in model.parameters() if tensor.requires_grad]
            offset = None if self.loss is None else data.response.new_zeros((), requires_grad=True)
            problem = self._problem(
                model.head, tensors, lambda rows: model.prepare(features(rows)), data, sample, offset=offset
            )
            search, outcome = self._search(problem, self.goal or "prediction")
            with torch.no_grad():
                model.intercept += problem.residual_and_intercept()[1]
        params = {name: value.detach().clone() for name, value in model.network.named_parameters()}
        return conclude(model, params, search, outcome, data)

    def fit_scm(
        self,
        scm: SCM,
        data: Any,
        response: str,
        instruments: str | Sequence[str],
        controls: str | Sequence[str] | None = None,
    ) -> Fit:
        """Train, in place, the parameters of the mean of ``response`` given its observed parents.

        Afterwards ``scm.sample`` and ``scm.do`` run through the learnt function. Hidden parents must enter
        that mean additively. No other parameter changes, the response's noise scale included.

        Parameters
        ----------
        data : dict or table
            Columns named after the sites.
        instruments, controls : names of columns
            Controls must be parents of the response.

        Returns
        -------
        Fit
            Its ``predict`` takes the observed parents by name, or as columns in the model's order.
        """
        shards, instruments, controls = Shards(self.process_group), as_names(instruments), as_names(controls)
        with self._isolated(shards):
            with shards.failing_together():
                function = mechanism_of(scm, self.device, column_names(data, "data"), response, instruments, controls)
            X, a, w = ({name: data[name] for name in names} for names in (function.predictors, instruments, controls))
            y, device = {response: data[response]}, scm.program.device
            rows = Dataset.read(X, y, a, w or None, missing=self.missing, device=device, group=self.process_group)
            function.require_shapes(rows)
            _take_first(function.trained, shards)
            problem = self._problem(
                function, function.trained, nn.Identity(), rows, working_sample(rows), free_intercept=False
            )
            rescale = self.standardize and problem.is_network
            with standardised_layers(problem, scm.program.modules) if rescale else nullcontext():
                search, outcome = self._search(problem, self.goal or "causal")
        function.freeze()
        return conclude(function, function.named_values(), search, outcome, rows)

    @contextmanager
    def _isolated(self, shards: Shards) -> Iterator[None]:
        with seeded(shards.first(resolve_seed(self.seed))), torch.enable_grad():
            yield

    def _problem(
        self,
        function: nn.Module,
        tensors: list[Tensor],
        prepare: Callable[[Tensor], Tensor],
        data: Dataset,
        sample: Dataset,
        **rest: Any,
    ) -> Problem:
        parameters = Parameters(tensors if rest.get("offset") is None else [*tensors, rest["offset"]])
        penalty = HSICPenalty() if self.penalty is None else self.penalty
        return Problem.of(function, parameters, prepare, data, sample, penalty, loss=self.loss, **rest)

    def _search(self, problem: Problem, goal: str) -> tuple[Search, Outcome]:
        solver: Solver = FullBatch(self.epochs)
        if self.optimizer or self.lr or self.batch_size:
            solver = Stepwise(self.optimizer, self.lr, self.epochs, self.batch_size)
        weight, decay = (None if value == "auto" else float(value) for value in (self.weight, self.weight_decay))
        with progress_line("Training", self.progress, unit=" epochs") as bar:
            search = Search(problem, solver, bar.update, goal=goal, alpha=self.alpha, weight=weight, decay=decay)
            return search, search.run()


def _try_network(model: Regressor, inputs: Tensor, data: Dataset) -> None:
    """Run the network once, which also creates lazy parameters."""
    try:
        with torch.no_grad():
            model.head(inputs[:2])
    except RuntimeError as error:
        raise ValueError(
            f"The network failed on inputs of shape {tuple(inputs.shape)}, with the columns "
            f"{listed(data.design_names)} (X, then the controls; labels as dummies): {error}"
        ) from error
    if not model.head(inputs[:2]).requires_grad:
        raise ValueError("The network's output does not depend on its trainable parameters. Do not detach it.")


def _take_first(tensors: list[Tensor], shards: Shards) -> None:
    """Start every process from the first one's parameters."""
    if shards.group is not None:
        parameters = Parameters(tensors)
        if len(set(shards.gather(len(parameters)))) > 1:
            raise ValueError("The processes passed models of different sizes. Build the same one in each.")
        parameters.write(shards.first(parameters.read()))
