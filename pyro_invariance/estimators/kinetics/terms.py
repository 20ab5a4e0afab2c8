"""The variables that a law may use, and the class of terms built from them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.settings import as_names, require_choice, require_known
from pyro_invariance.inputs.table import listed

MAX_TERM_CELLS = 10**8

Term = tuple[str, ...]
Function = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Line:
    """A variable that is a straight line in the target."""

    offset: float
    slope: float

    def __call__(self, target: Tensor) -> Tensor:
        return self.offset + self.slope * target


def evaluate(function: Function, target: Tensor) -> Tensor:
    return torch.as_tensor(function(target.clone()), dtype=target.dtype, device=target.device).expand_as(target)


class Variables:
    """The measured species and the factors that are functions of the target."""

    def __init__(self, species: Sequence[str], target: str, factors: Any) -> None:
        self.species, self.target = list(species), target
        self.functions: dict[str, Function] = dict(factors) if isinstance(factors, Mapping) else {}
        if others := [name for name, function in self.functions.items() if not callable(function)]:
            raise ValueError(
                f"factors: {listed(others)} must map to a function of the target, such as lambda y: 2 - y."
            )
        self.factors = list(dict.fromkeys(as_names(factors)))
        # By name, so that nothing depends on the order of the columns.
        self.names = sorted({*species, *self.functions})
        require_known("factors", self.factors, self.names, "species")

    def values(self, measured: Tensor) -> Tensor:
        """(variables + 1, rows) from (rows, species). The last is 1, and pads short terms."""
        columns = dict(zip(self.species, measured.T, strict=True))
        target = columns[self.target]
        for name, function in self.functions.items():
            columns[name] = evaluate(function, target)
            if not columns[name].isfinite().all():
                raise ValueError(f"factors: {name!r} is NaN or infinite at some measured values of the target.")
        return torch.stack([*(columns[name] for name in self.names), torch.ones_like(target)])

    def following_target(self, measured: Tensor) -> dict[str, Function]:
        """What a prediction must recompute from its state: the target, its functions, and columns such as 2 - Y."""
        centred, column = measured - measured.mean(0), self.species.index(self.target)
        target = centred[:, column]
        slopes = target @ centred / (target @ target)
        offsets = measured.mean(0) - slopes * measured[:, column].mean()
        # The tolerance allows for a table that was saved with four digits.
        exact = (centred - target.outer(slopes)).norm(dim=0) < 1e-3 * centred.norm(dim=0)
        copies = (exact & ~constant_columns(measured)).nonzero()[:, 0].tolist()
        lines = {self.species[i]: Line(float(offsets[i]), float(slopes[i])) for i in copies}
        return {**lines, self.target: Line(0.0, 1.0), **self.functions}


class Terms:
    """The terms of a class, as rows of variable numbers. In a model, the number ``len(terms)`` means no term."""

    def __init__(self, variables: Variables, numbers: Iterable[Sequence[int]], device: torch.device) -> None:
        self.variables = variables
        columns = list(itertools.zip_longest(*numbers, fillvalue=len(variables.names)))
        if not columns:
            raise ValueError("The class has no term with a species in it. Pass at least one.")
        self.numbers = torch.tensor(columns, device=device).T

    @classmethod
    def mass_action(cls, variables: Variables, degree: int, rows: int, device: torch.device) -> Terms:
        """Products of up to ``degree`` species, each times one factor if there are any."""
        forced: list[tuple[int, ...]] = [(variables.names.index(name),) for name in variables.factors]
        free = [number for number, name in enumerate(variables.names) if name not in variables.factors]
        products = math.comb(len(free) + degree, degree)
        _require_room(len(forced) * products if forced else products - 1, rows)
        numbers = (
            factor + product
            for factor in forced or [()]
            for size in range(0 if forced else 1, degree + 1)
            for product in itertools.combinations_with_replacement(free, size)
        )
        return cls(variables, numbers, device)

    @classmethod
    def given(cls, variables: Variables, terms: Iterable[Any], argument: str, rows: int, device: torch.device) -> Terms:
        """The user's terms, each once."""
        distinct = {canonical(term): as_names(term) for term in terms}
        require_known(argument, sorted({name for term in distinct for name in term}), variables.names, "species")
        _require_room(len(distinct), rows)
        position = {name: number for number, name in enumerate(variables.names)}
        return cls(variables, ([position[name] for name in term] for term in distinct.values()), device)

    def __len__(self) -> int:
        return len(self.numbers)

    def named(self, which: Tensor | slice = slice(None)) -> list[Term]:
        names = self.variables.names
        return [tuple(names[i] for i in term if i < len(names)) for term in self.numbers[which].tolist()]

    def positions(self) -> dict[Term, int]:
        return {canonical(term): number for number, term in enumerate(self.named())}

    def number_models(self, models: Sequence[Sequence[Any]]) -> Tensor:
        """The distinct models as rows of term numbers."""
        position = self.positions()
        distinct = dict.fromkeys(tuple(sorted({position[canonical(term)] for term in model})) for model in models)
        return self.numbers.new_tensor(list(itertools.zip_longest(*distinct, fillvalue=len(self)))).T

    def species_in(self, models: Tensor) -> Tensor:
        """Whether each model uses each species: (models, species). A function of the target counts as the target."""
        species, target = self.variables.species, self.variables.target
        owners = [species.index(name if name in species else target) for name in self.variables.names]
        owned = self.numbers.new_tensor([*owners, len(species)])[self.numbers]
        owned = torch.nn.functional.pad(owned, (0, 0, 0, 1), value=len(species))[models].flatten(1)
        return models.new_zeros(len(models), len(species) + 1, dtype=torch.bool).scatter(1, owned, True)[:, :-1]

    def signs(self, rule: Any) -> Tensor | None:
        """The sign that each term's coefficient must have, or 0 if it is free."""
        if rule is None:
            return None
        signs = self.numbers.new_zeros(len(self) + 1, dtype=torch.float64)
        if isinstance(rule, Mapping):
            position = self.positions()
            for term, sign in rule.items():
                require_choice(f"signs[{term!r}]", sign, (-1, 0, 1))
                if canonical(term) not in position:
                    raise ValueError(f"signs: {term!r} is no term of the class. Write it with its factor, if any.")
                signs[position[canonical(term)]] = sign
        else:
            require_choice("signs, unless a dict of terms,", rule, ("mass_action",))
            consumes = (self.numbers == self.variables.names.index(self.variables.target)).any(1)
            signs[:-1] = 1 - 2 * consumes
        return signs


def canonical(term: Any) -> Term:
    return tuple(sorted(map(str, as_names(term))))


def _require_room(terms: int, rows: int) -> None:
    if terms * rows > MAX_TERM_CELLS:
        raise ValueError(
            f"The class has {terms:,} terms at {rows:,} points in time, past the limit of {MAX_TERM_CELLS:,} "
            "cells. Lower the degree, drop species, or pass the terms to consider."
        )
