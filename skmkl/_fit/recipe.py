"""Every estimator's parameters in one record, checked in one place."""

from dataclasses import dataclass, fields
from typing import Any

from sklearn.utils import check_random_state

from .._gram.scaling import SCALINGS
from .._solvers.weighting import WEIGHTINGS
from .._utils.parameters import check_flag, check_number, check_option
from .._utils.resources import Resources


@dataclass(frozen=True)
class Recipe:
    """The defaults stand for the parameters that an estimator does not have."""

    kernels: Any = "auto"
    C: float = 1.0
    p: float = 1.0
    l1_ratio: float | None = None
    kernel_weighting: str = "margin"
    easymkl_lambda: float = 0.1
    scaling: str | None = "auto"
    missing: str = "error"
    loss: str = "hinge"
    loss_power: float = 1.5
    max_norm: float | None = None
    fit_intercept: bool = True
    solver: str = "auto"
    positive: bool = True
    multi_class: str = "ovo"
    share_weights: bool = True
    bound: str | None = "tightest"
    delta: float = 0.05
    n_draws: int | str = "auto"
    cache_size: float = 1000
    approximation_rank: int | None = None
    tol: float = 1e-3
    max_iter: int = 200
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = 0

    @classmethod
    def of(cls, parameters: dict[str, Any]) -> "Recipe":
        known = {field.name for field in fields(cls)}
        recipe = cls(**{name: value for name, value in parameters.items() if name in known})
        recipe._check_values()
        recipe._check_conflicts()
        return recipe

    @property
    def resources(self) -> Resources:
        return Resources(self.cache_size, self.n_jobs)

    @property
    def chosen_solver(self) -> str:
        if self.solver != "auto":
            return self.solver
        return "newton" if self.positive else "sdp"

    @property
    def class_p(self) -> float:
        """The p of a ball that holds the weights, for the chaos and the bounds."""
        return float(self.p) if self.l1_ratio is None else 1.0

    def seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _check_values(self) -> None:
        check_number("C", self.C, "(0, inf)")
        check_number("p", self.p, "[1, inf]")
        check_number("l1_ratio", self.l1_ratio, "[0, 1]", also=[None])
        check_option("kernel_weighting", self.kernel_weighting, WEIGHTINGS)
        check_number("easymkl_lambda", self.easymkl_lambda, "[0, 1]")
        check_option("scaling", self.scaling, SCALINGS)
        check_option("missing", self.missing, ("error", "ignore_view"))
        check_number("loss_power", self.loss_power, "[1, 10]")
        check_number("max_norm", self.max_norm, "(0, inf)", also=[None])
        check_option("solver", self.solver, ("auto", "newton", "qcqp", "sdp"))
        check_option("multi_class", self.multi_class, ("ovo", "ovr"))
        check_number("delta", self.delta, "(0, 1)")
        check_number("n_draws", self.n_draws, "[2, inf)", integer=True, also=["auto"])
        check_number("cache_size", self.cache_size, "(0, inf]")
        rank = self.approximation_rank
        check_number("approximation_rank", rank, "[1, inf)", integer=True, also=[None])
        check_number("tol", self.tol, "(0, inf)")
        check_number("max_iter", self.max_iter, "[1, inf)", integer=True)
        check_number("n_jobs", self.n_jobs, "(-inf, inf)", integer=True, also=[None])
        if self.n_jobs == 0:
            raise ValueError("n_jobs must not be 0. Use 1 for one core, or -1 for all.")
        if not isinstance(self.verbose, bool):
            check_number("verbose", self.verbose, "[0, inf)", integer=True)
        for name in ("fit_intercept", "positive", "share_weights"):
            check_flag(name, getattr(self, name))
        if not hasattr(self.random_state, "randint"):
            check_number(
                "random_state", self.random_state, "[0, 4294967295]", integer=True, also=[None]
            )

    def _check_conflicts(self) -> None:
        solver = self.chosen_solver
        if not self.positive:
            if solver != "sdp":
                raise ValueError(f'positive=False needs solver="sdp" or "auto"; got {solver!r}.')
            if self.scaling not in ("auto", "variance", "trace"):
                raise ValueError(
                    'positive=False needs scaling="variance" or "trace", without which signed '
                    f"weights can grow without limit; got scaling={self.scaling!r}."
                )
        if solver == "newton":
            return
        covered = {
            "loss": ("hinge", "squared_hinge"),
            "p": (1,),
            "l1_ratio": (None, 1),
            "kernel_weighting": ("margin",),
            "approximation_rank": (None,),
        }
        for name, values in covered.items():
            if getattr(self, name) not in values:
                cause = f"solver={solver!r}" if self.positive else 'positive=False (solver="sdp")'
                raise ValueError(
                    f"{cause} does not cover {name}={getattr(self, name)!r}. Use "
                    f'{name}={values[0]!r}, or solver="newton" with positive=True.'
                )
