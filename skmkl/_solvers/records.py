"""What solvers are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from .._utils.arrays import Array
from .problem import Problem


def _silent(n_iter: int, gap: float) -> None:
    pass


@dataclass(frozen=True)
class Settings:
    """When to stop, and whom to tell of each step's gap."""

    tol: float = 1e-3
    max_iter: int = 200
    report: Callable[[int, float], None] = field(default=_silent)


@dataclass(frozen=True)
class Accuracy:
    """How well a kernel machine is to be solved at fixed weights."""

    share: float  # its own duality gap, relative to its value
    slope: float  # the violation of the optimality conditions, in units of the scores
    strict: bool = False  # whether `slope` must hold on every row, or only in SMO's block
    sparse: bool = False  # whether the weights are: the gap is then of first order in `slope`


@dataclass(frozen=True, eq=False)
class Iterate:
    """One problem's primal and dual variables at some kernel weights."""

    coef: Array  # a, feasible
    scores: Array  # f on the problem's rows, without the intercept
    penalty: float  # |f|^2 / 2
    norms: Array  # a' K_m a for every kernel
    parts: Array | None = None  # theta_m K_m a for the kernels that have weight, if known
    value: float = 0.0  # the objective, with its proximal term
    slack: float = 0.0  # how far `value` may be from its optimum
    state: Any = None  # private to the machine that made the iterate, which goes on from it

    def times(self, factor: float) -> "Iterate":
        """The iterate whose function is a multiple of this one's."""
        return replace(
            self,
            coef=factor * self.coef,
            scores=factor * self.scores,
            penalty=factor**2 * self.penalty,
            norms=factor**2 * self.norms,
            parts=None if self.parts is None else factor * self.parts,
            state=None if self.state is None else factor * self.state,
        )


@dataclass(frozen=True, eq=False)
class Solution:
    """Kernel weights, a point for each problem, and their certificate."""

    weights: Array
    iterates: list[Iterate]
    intercepts: list[float]
    objective: float
    dual: float
    gap: float
    problems: list[Problem]
    n_iter: int = 1

    @classmethod
    def guess(cls, weights: Array, problems: list[Problem]) -> "Solution":
        """A warm start that knows only weights near the optimum."""
        unknown: list[Any] = [None] * len(problems)
        return cls(weights, unknown, unknown, float("inf"), 0.0, 0.01, problems)

    @property
    def is_guess(self) -> bool:
        return self.iterates[0] is None

    def on_kernels(self, positions: Array) -> "Solution":
        """The same solution on some of the kernels, which include all that have weight."""
        iterates = [replace(each, norms=each.norms[positions]) for each in self.iterates]
        return replace(self, weights=self.weights[positions], iterates=iterates)
