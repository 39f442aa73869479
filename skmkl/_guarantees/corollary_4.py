"""Ying and Campbell's margin bound as printed, on the scaled kernels that the fit searched."""

from dataclasses import dataclass

import numpy as np

from .._fit.tasks import Classification
from .._persistence import stored
from .._utils.arrays import conjugate, p_norm
from ..bounds._fit_report import Terms
from ..bounds._ying_campbell import margin_bound_terms, regularization_from_C
from .evidence import BinaryFit


@stored("corollary_4")
@dataclass(frozen=True)
class Corollary4:
    """The inputs of the paper's margin bound."""

    n_rows: int
    ramp: float
    chaos: float
    kappa: float
    regularization: float

    def terms(self, nats: float) -> Terms:
        delta = max(np.exp(-nats), 1e-300)
        rest = margin_bound_terms(self.n_rows, self.chaos, self.kappa, self.regularization, delta)
        return {"training loss": self.ramp, "complexity": rest[0], "confidence": rest[1]}


def variants(binary: BinaryFit) -> list[Corollary4]:
    fit, task, evidence = binary.fit, binary.fit.task, binary.evidence
    assert isinstance(task, Classification)
    if not fit.params.weighting.positive:
        return []
    n, p = len(evidence.margins), fit.params.weighting.enclosing_p
    if task.max_norm is None:
        regularization = regularization_from_C(task.cost_factor, n, loss=task.loss)
    else:
        regularization = task.max_norm**-2
    largest = evidence.diagonals.max(axis=1) / fit.scales
    bound = Corollary4(
        n_rows=n,
        ramp=float(np.clip(1 - evidence.margins, 0, 1).mean()),
        chaos=float((evidence.draws or binary.bank_draws).complexity(p, fit.scales)),
        kappa=float(np.sqrt(p_norm(largest, conjugate(p)))),
        regularization=regularization,
    )
    return [bound]
