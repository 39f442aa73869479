"""The choice of the machines that solve problems at fixed kernel weights."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from .._gram import FeatureSource, Gram
from .._utils.arrays import Array, chunks
from .batch_machine import BatchMachine, have_same_rows
from .dual_machine import DualMachine
from .machine_features import passes_over
from .primal_machine import PrimalMachine, PrimalTeam
from .problem import Problem
from .records import Accuracy, Iterate
from .smooth_machine import SmoothMachine

Machine = DualMachine | PrimalMachine

# Problems are batched if there are so many in a row, of at most so many rows.
_MIN_BATCH, _MAX_BATCHED, _MAX_BATCHED_DENSE = 4, 1200, 400
_MAX_TEAM = 32  # problems that share their passes over features
_N_SAMPLED = 48  # about so many batched problems give the Hessian in the weights


def machine_for(gram: Gram) -> type[Machine]:
    """The machine that takes any one problem on this Gram."""
    return PrimalMachine if isinstance(gram.source, FeatureSource) else DualMachine


class _Alone:
    """A machine of one problem, with the methods of those that take several."""

    def __init__(self, machine: DualMachine) -> None:
        self.machine, self.problems = machine, [machine.problem]

    def start(self, weights: Array, warm: list, growths: list) -> list[Iterate]:
        return [self.machine.start(weights, warm[0], growths[0])]

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        return [self.machine.ridge(iterates[0], weights, gap)]

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        return [self.machine.solve(weights, iterates[0], centres[0], ridges[0], accuracy)]

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        root = self.machine.curvature(iterates[0], weights, ridges[0], kernels)
        return np.sqrt(self.problems[0].importance) * root

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        spans, exact = self.machine.spans(iterates[0], weights, responses[0])
        return [spans], exact


def _batches(problems: list[Problem], capacity: float, n_kernels: int) -> list[list[Problem]]:
    """Runs of problems whose blocks fit in memory together, and enough of them for threads."""
    total = sum(len(problem.rows) ** 2 for problem in problems)
    # On the same rows a batch reads each kernel once, so many kernels call for large batches.
    least = 2**19 * (n_kernels if have_same_rows(problems) else 1)
    size = min(max(total / 8, least), 2**23, capacity / 8)
    return [problems[part] for part in chunks(len(problems), len(problems) * size / total + 1)]


def _choose(gram: Gram, problems: list[Problem]) -> list[Any]:
    """Machines that take the problems in order, one or more each."""
    single, first, capacity = machine_for(gram), problems[0], gram.room
    if single is PrimalMachine:
        size = min(max(gram.room / (8 * gram.n_rows), 2), _MAX_TEAM)
        passes = passes_over(gram)
        return [PrimalTeam(gram, problems[part], passes) for part in chunks(len(problems), size)]
    if first.dense and have_same_rows(problems):
        return [SmoothMachine(gram, problems, capacity)]
    machines: list = []
    limit = min(_MAX_BATCHED_DENSE if first.dense else _MAX_BATCHED, np.sqrt(capacity / 8))
    share = capacity / sum(len(problem.rows) ** 2 for problem in problems)
    for small, group in groupby(problems, lambda problem: len(problem.rows) <= limit):
        run = list(group)
        if small and len(run) >= _MIN_BATCH and not gram.only_multiplies:
            share_sampled = _N_SAMPLED / len(problems)
            machines += [
                BatchMachine(gram, batch, int(share_sampled * len(batch)) + 2)
                for batch in _batches(run, capacity, gram.n_kernels)
            ]
        elif first.dense:
            machines += [SmoothMachine(gram, [p], share * len(p.rows) ** 2) for p in run]
        else:
            machines += [_Alone(DualMachine(gram, problem)) for problem in run]
    return machines


class Machines:
    """The machines of problems that share their weights. Lists have an item for each."""

    def __init__(self, gram: Gram, problems: list[Problem]) -> None:
        self.resources, self.machines = gram.resources, _choose(gram, problems)
        ends = list(accumulate(len(machine.problems) for machine in self.machines))
        self.parts = list(map(slice, [0, *ends], ends))
        self.work = sum(len(problem.rows) ** 2 for problem in problems) * gram.n_kernels / 20

    def _each(self, function: Callable[[Any, slice], Any]) -> list:
        pairs = list(zip(self.machines, self.parts, strict=True))
        return self.resources.in_threads(lambda pair: function(*pair), pairs, self.work)

    def _joined(self, function: Callable[[Any, slice], list]) -> list:
        return list(chain.from_iterable(self._each(function)))

    def start(self, weights: Array, warm: Sequence[Iterate | None], growths: list) -> list[Iterate]:
        """`growths` are the problems' C over their warm starts'."""
        return self._joined(lambda machine, k: machine.start(weights, warm[k], growths[k]))

    def ridges(self, iterates: list[Iterate], weights: Array, gap: float) -> list:
        """The strengths of the proximal terms."""
        return self._joined(lambda machine, k: machine.ridges(iterates[k], weights, gap))

    def solve(
        self, weights: Array, iterates: list, centres: list, ridges: list, accuracy: Accuracy
    ) -> list[Iterate]:
        return self._joined(
            lambda machine, k: machine.solve(weights, iterates[k], centres[k], ridges[k], accuracy)
        )

    def curvature(self, iterates: list, weights: Array, ridges: list, kernels: Array) -> Array:
        """R such that R'R is the objective's Hessian in the weights of some kernels."""
        return np.vstack(
            self._each(lambda m, k: m.curvature(iterates[k], weights, ridges[k], kernels))
        )

    def spans(self, iterates: list, weights: Array, responses: list) -> tuple[list[Array], bool]:
        """How far each row's score falls without it, per unit of its coefficient; and if exact."""
        results = self._each(lambda machine, k: machine.spans(iterates[k], weights, responses[k]))
        return [row for spans, _ in results for row in spans], all(exact for _, exact in results)
