"""Problems that share their kernel weights, handed to the solver that the options name."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._gram import Gram
from .._utils.parameters import check_flag, check_number, check_option
from . import lanckriet
from .certificate import certify
from .far_targets import with_nearer_targets
from .losses import EpsilonInsensitive
from .max_norm import Solver, solve_with_max_norm
from .problem import Problem
from .records import Iterate, Settings, Solution
from .screening import solve_newton
from .weight_sets import Fixed, WeightSet, weight_set
from .weighting import WEIGHTINGS, alignment_weights, easymkl_weights


@dataclass(frozen=True)
class Weighting:
    """The set that the kernel weights range over, and how they are found in it."""

    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    easymkl_lambda: float = 0.1
    solver: str = "auto"
    positive: bool = True

    def check(self) -> None:
        check_number("p", self.p, "[1, inf]")
        check_number("l1_ratio", self.l1_ratio, "[0, 1]", also=[None])
        check_option("kernel_weighting", self.kernel_weighting, WEIGHTINGS)
        check_number("easymkl_lambda", self.easymkl_lambda, "[0, 1]")
        check_option("solver", self.solver, ("auto", "newton", "qcqp", "sdp"))
        check_flag("positive", self.positive)
        if not self.positive and self.chosen_solver != "sdp":
            raise ValueError(f'positive=False needs solver="sdp" or "auto"; got {self.solver!r}.')
        self.require("p", self.p, (1,))
        self.require("l1_ratio", self.l1_ratio, (None, 1))
        self.require("kernel_weighting", self.kernel_weighting, ("margin",))

    def require(self, name: str, value: object, covered: tuple) -> None:
        """Refuse a parameter's value that only the "newton" solver covers."""
        if self.chosen_solver != "newton" and value not in covered:
            cause = f"solver={self.solver!r}" if self.positive else 'positive=False (solver="sdp")'
            raise ValueError(
                f"{cause} does not cover {name}={value!r}. Use {name}={covered[0]!r}, or "
                'solver="newton" with positive=True.'
            )

    @property
    def chosen_solver(self) -> str:
        if self.solver != "auto":
            return self.solver
        return "newton" if self.positive else "sdp"

    @property
    def enclosing_p(self) -> float:
        """The p of a ball that holds the weights, for the chaos and the bounds."""
        return float(self.p) if self.l1_ratio is None else 1.0

    @property
    def effective_p(self) -> float:
        """The p whose weights are about as sparse."""
        return float(self.p) if self.l1_ratio is None else 2 - self.l1_ratio

    def by_margin(self, n_kernels: int) -> bool:
        """Whether the weights are learned together with the function."""
        fixed = weight_set(self.p, self.l1_ratio, n_kernels).fixed
        return self.kernel_weighting == "margin" and not fixed


def _weight_set(weighting: Weighting, gram: Gram, problems: list[Problem], C: float) -> WeightSet:
    chosen = weight_set(weighting.p, weighting.l1_ratio, gram.n_kernels)
    if weighting.kernel_weighting == "margin":
        return chosen
    weights = np.zeros(gram.n_kernels)
    if weighting.kernel_weighting == "alignment":
        weights = alignment_weights(gram, problems)
    elif weighting.kernel_weighting == "easymkl":
        weights = easymkl_weights(gram, problems, weighting.easymkl_lambda, C)
    weights = weights if weights.any() else np.ones(gram.n_kernels)
    return Fixed(weights / weights.max() if chosen.fixed else chosen.rescale(weights))


def _without_kernels(problems: list[Problem]) -> Solution:
    """Every kernel is constant, so f is its intercept. There is nothing to iterate on."""
    nothing = np.zeros(0)
    zeros = [np.zeros(len(problem.rows)) for problem in problems]
    iterates = [Iterate(z, z, 0.0, nothing, np.zeros((0, len(z)))) for z in zeros]
    return replace(certify(problems, iterates, nothing, Fixed(nothing)), gap=0.0)


def solve(
    gram: Gram,
    problems: list[Problem],
    start: Solution | None,
    weighting: Weighting,
    settings: Settings,
    C: float,
    max_norm: float | None,
) -> Solution:
    """`C` is the factor of the rows' weights in the problems' costs."""
    if gram.n_kernels == 0:
        return _without_kernels(problems)
    solvers: dict[str, Solver] = {
        "newton": solve_newton,
        "qcqp": lanckriet.solve_qcqp,
        "sdp": partial(lanckriet.solve_sdp, positive=weighting.positive),
    }
    solver = solvers[weighting.chosen_solver]
    if max_norm is not None:
        solver = partial(solve_with_max_norm, solver=solver, radius=max_norm)

    def run(problems: list[Problem], start: Solution | None) -> Solution:
        # Steps may overflow on a kernel that is indefinite. The certificate then says so.
        with np.errstate(over="ignore", invalid="ignore"):
            return solver(
                gram, problems, _weight_set(weighting, gram, problems, C), settings, start
            )

    if isinstance(problems[0], EpsilonInsensitive) and len(problems) == 1:
        return with_nearer_targets(run, problems[0], start)
    return run(problems, start)
