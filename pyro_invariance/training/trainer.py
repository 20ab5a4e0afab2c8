"""The front door of the search."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.dataset import Dataset, require_no_identifier
from pyro_invariance.inputs.labels import class_numbers, read_clusters, read_label_column
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, as_names, require_choice, require_count, require_number
from pyro_invariance.inputs.streams import working_sample
from pyro_invariance.penalties.base import Penalty, require_fixed
from pyro_invariance.report.progress import progress_line
from pyro_invariance.rows.shards import Shards
from pyro_invariance.scm.model import SCM, require_bare, require_scm
from pyro_invariance.scm.parameters import named_values, restored_on_failure
from pyro_invariance.training.effects.causal import parameter_root
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.loaders import Loader
from pyro_invariance.training.losses.base import Loss, LossFunction
from pyro_invariance.training.losses.choice import named, require_loss, resolve_loss, takes_labels
from pyro_invariance.training.mechanism import mechanism_of, require_roles
from pyro_invariance.training.monitor import Monitor, TrainingStep
from pyro_invariance.training.problem import Parameters, Problem
from pyro_invariance.training.raw_units import Scaling, standardised_layers
from pyro_invariance.training.responses import numeric_response
from pyro_invariance.training.running import run
from pyro_invariance.training.setup import Setup
from pyro_invariance.training.whole.learning import Held
from pyro_invariance.training.whole.workflow import fit_model


@dataclass
class Trainer:
    """Among the models that a penalty's test accepts, find the one that predicts best.

    It minimises ``loss + weight * (penalty + allowance for confounding) + prior``, and raises the weight until the
    penalty's test accepts. ``fit.plan`` shows what each "auto" became, and why.

    Parameters
    ----------
    penalty : Penalty, optional
        By default :class:`HSICPenalty` where independence holds, and else :class:`KernelMomentPenalty`.
    goal : "prediction" or "causal", optional
        "causal" estimates the structural function instead: the weight rises until the loss only breaks
        ties. By default :meth:`fit` predicts and :meth:`fit_scm` is causal.
    alpha : float
        The level of the test.
    weight : "auto", "cv" or float
        A number replaces the weight that the test would choose, and changes nothing else. "cv" takes the weight that
        predicts best in held-out environments, which are the instruments' values or ranges of them.
    device : optional
        Where to train; by default where the data is.
    seed : int or None
        Decides held-out rows, minibatches and dropout.
    loss : "squared", "logistic", "multinomial", "poisson", or a function of (prediction, response)
        Under the last three the network gives log odds, logits or a log mean. A function returns a non-negative loss
        per row, or its mean.
    residual : function of (prediction, response), optional
        What must be invariant, in place of the loss's own residual: a number or a vector for each row.
    allowance : "auto" or bool
        Whether to add a squared error that forgives smooth confounding, which shows the detail that the penalty
        barely sees. "auto" adds it where it can apply and help.
    optimizer, lr, batch_size : optional
        Any of these replaces the full-batch solver with ``optimizer(parameters, lr=lr)``, by default Adam.
    epochs : int, optional
        The passes over the rows for each weight; by default, until the objective stops falling.
    weight_decay : "auto" or float
        The precision of a Gaussian prior on the parameters. "auto" is learnt from the rows for a
        network, and zero for a model that is linear in its parameters or has at most 16.
    standardize : bool
        Train on standardised inputs and response. Turn it off for a network that needs raw values.
    missing : "raise" or "drop"
        What to do with rows that have missing or infinite values.
    progress : bool
        Show a progress line once a fit has taken a few seconds.
    callbacks : list of functions
        Each gets a :class:`TrainingStep` after every epoch.
    checkpoint : path, optional
        The search is written there as it goes. The same call resumes from it.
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
    loss: str | LossFunction | None = "squared"
    residual: LossFunction | None = None
    allowance: bool | str = "auto"
    optimizer: Callable[..., torch.optim.Optimizer] | None = None
    lr: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    weight_decay: float | str = "auto"
    standardize: bool = True
    missing: str = "raise"
    progress: bool = True
    callbacks: Sequence[Callable[[TrainingStep], object]] = ()
    checkpoint: str | os.PathLike[str] | None = None
    process_group: Any = None
    survives_interrupt: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.penalty, Penalty | None):
            raise ValueError(f"penalty must be an unbound Penalty, such as HSICPenalty(), but got {self.penalty!r}.")
        require_choice("goal", self.goal, (None, "prediction", "causal"))
        require_choice("missing", self.missing, ("raise", "drop"))
        require_number("alpha", self.alpha, below=1)
        for name in ("weight", "weight_decay"):
            if getattr(self, name) != "auto" and (name, getattr(self, name)) != ("weight", "cv"):
                require_number(f'{name}, unless "auto",', getattr(self, name), zero=True)
        if self.lr is not None:
            require_number("lr", self.lr)
        if self.epochs is not None:
            require_count("epochs", self.epochs)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, least=4)
        require_loss(self.loss, self.residual)
        if not (isinstance(self.callbacks, Sequence) and all(map(callable, self.callbacks))):
            raise ValueError(f"callbacks must be a list of functions of one TrainingStep, but got {self.callbacks!r}.")
        require_choice("allowance", self.allowance, ("auto", True, False))
        if not (self.optimizer is None or callable(self.optimizer)):
            raise ValueError(
                "optimizer must be a class or a function of the parameters, such as torch.optim.SGD, "
                "since each weight gets a fresh one."
            )
        if self.process_group is not None and not (self.penalty is None or self.penalty.has_sums):
            raise ValueError(
                "process_group needs sums over all rows: give your penalty the methods sums and from_sums."
            )

    def fit(
        self,
        network: nn.Module,
        X: Any,
        y: Any = None,
        instruments: Any = None,
        controls: Any = None,
        *,
        clusters: Any = None,
    ) -> Fit:
        """Train a copy of ``network``, which maps rows of X to a number, or to one for each class or column of y.

        Parameters
        ----------
        X : table, array or tensor; or a DataLoader alone
            Images, sequences and token ids keep their shape and type. A loader gives batches of
            ``(x, y, instruments)``, or those and the controls, and may be too large for memory.
        controls : optional
            They follow X's columns. Beside shaped rows they are added linearly, unless ``forward`` takes them as a
            second argument.
        clusters : labels, optional
            Rows with the same label, such as repeated measurements, may depend on each other.
        """
        with Shards(self.process_group).failing_together():
            if y is None and instruments is None:
                if controls is not None or clusters is not None:
                    raise ValueError("A loader's batches hold its controls, and it takes no clusters. Leave those out.")
                read = partial(self.read, clusters=None, device=self.device)
                sample, loader = Loader.read(X, read, Shards(self.process_group), resolve_seed(self.seed))
                return self.fit_dataset(network, sample, loader=loader)
            return self.fit_dataset(network, self.read(X, y, instruments, controls, clusters, self.device))

    def read(self, X: Any, y: Any, instruments: Any, controls: Any, clusters: Any, device: Device) -> Dataset:
        require_fixed(instruments)
        y, reader = (read_label_column(y, "y"), class_numbers) if takes_labels(self.loss) else (y, numeric_response)
        settings = {"missing": self.missing, "device": device, "group": self.process_group, "read_response": reader}
        data = Dataset.read(X, y, instruments, controls, clusters=read_clusters(clusters), **settings)
        if data.controls is not None:
            require_no_identifier(data.controls, data.shards)
        return data

    def _loss(self, sample: Dataset, goal: str) -> Loss:
        return resolve_loss(self.loss, sample.response, goal, self.residual, len(sample.classes or ()))

    def fit_dataset(
        self,
        network: nn.Module,
        data: Dataset,
        features: Callable[[Tensor], Tensor] = lambda rows: rows,
        loader: Loader | None = None,
    ) -> Fit:
        """:meth:`fit`, for rows that have been read. The network takes ``features`` of them.

        With a ``loader``, they are a sample of it.
        """
        seed, goal = data.shards.first(resolve_seed(self.seed)), self.goal or "prediction"
        with torch.enable_grad():
            setup = Setup.of(network, data, features, partial(self._loss, goal=goal), self.standardize, seed)
            blocks = (partial(loader.problems, setup), loader.n) if loader else None
            outcome = run(self, setup.problem, goal, seed, blocks)
            if setup.problem.free_intercept:
                setup.regressor.intercept += setup.problem.intercept()
        fit = Fit.of(*setup.finished(), outcome, data, setup.sample)
        return replace(fit, n_rows=loader.n) if loader else fit

    def fit_scm(
        self,
        scm: SCM,
        data: Any,
        response: str | None = None,
        instruments: str | Sequence[str] | None = None,
        controls: str | Sequence[str] | None = None,
        *,
        clusters: Any = None,
        rest: str | None = None,
    ) -> Any:
        """Train the parameters of a Pyro model in place, so that ``scm.sample`` and ``scm.do`` run through them.

        With no ``response``, every parameter of every equation is learnt, with the hidden sites integrated out.
        With one, only its mean given its observed parents is, by invariance. That assumes no distribution, but the
        hidden parents must enter additively.

        Parameters
        ----------
        data : dict or table
            Columns named after the sites.
        instruments, controls : names of columns
            For a ``response``. Controls must be parents of it.
        clusters : name of a column, or labels, optional
            As in :meth:`fit`.
        rest : "likelihood", optional
            After the response's function, learn all other parameters too.

        Returns
        -------
        ModelFit, or Fit for a response alone
            The latter's ``predict`` takes the observed parents by name, or as columns in the model's order.
        """
        shards, labels = Shards(self.process_group), data[clusters] if isinstance(clusters, str) else clusters
        with shards.failing_together(), torch.enable_grad():
            require_scm(scm)
            require_roles(scm, self.device, response, instruments, controls, rest)
            if isinstance(loss := named(self.loss), str) and loss != "squared":
                raise ValueError(
                    f"In a Pyro model the site's distribution takes the place of loss={loss!r}. Leave out the loss; "
                    "and the response too, if a hidden cause acts inside the link."
                )
            shards.share(scm.program.tensors())
            seed = shards.first(resolve_seed(self.seed))
            if response is not None and rest is None:
                return self._fit_response(scm, data, response, instruments, controls, labels, seed)[0]
            require_bare(scm, "fit_scm")
            if self.process_group is not None or self.checkpoint is not None:
                raise ValueError(
                    "A whole model is learnt in one go and one process. Leave out process_group and checkpoint."
                )
            with restored_on_failure(scm.program):
                first = None
                if response is not None:
                    fit, problem = self._fit_response(scm, data, response, instruments, controls, labels, seed)
                    first = fit, Held(problem.parameters, parameter_root(problem.held, fit.plan, fit.prior))
                with progress_line("Learning the model", self.progress, unit=" epochs") as bar:
                    return fit_model(scm, data, labels, self, seed, Monitor(bar, self.callbacks), first)

    def _fit_response(
        self, scm: SCM, data: Any, response: str, instruments: Any, controls: Any, clusters: Any, seed: int
    ) -> tuple[Fit, Problem]:
        instruments, controls = as_names(instruments), as_names(controls)
        function = mechanism_of(scm, column_names(data, "data"), response, instruments, controls)
        X, a, w = ({name: data[name] for name in names} for names in (function.predictors, instruments, controls))
        rows = self.read(X, {response: data[response]}, a, w or None, clusters, scm.program.device)
        function.require_shapes(rows)
        sample, goal = working_sample(rows), self.goal or "causal"
        problem = Problem.of(
            rows,
            sample,
            nn.Identity(),
            function=function,
            parameters=Parameters(function.trained, function.is_free),
            modules=scm.program.modules,
            loss=self._loss(sample, goal),
            free_intercept=False,
        )
        is_scaled = self.standardize and problem.is_network
        with standardised_layers(problem, seed) if is_scaled else nullcontext(Scaling()) as scaling:
            outcome = run(self, problem, goal, seed)
        if function.n_kept:
            reason = "they belong to the hidden parents, the noise or another equation"
            outcome = replace(outcome, plan=outcome.plan.noting("left alone", f"{function.n_kept} parameters", reason))
        fit = Fit.of(function.frozen(), named_values(scm.program, function.trained), outcome, rows, sample)
        return replace(fit, prior=scaling.raw_prior(fit.prior, problem.parameters)), problem
