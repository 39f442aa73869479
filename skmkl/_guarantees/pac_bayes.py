"""The PAC-Bayes bound with a prior fixed beforehand, and what both priors share."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import gammaln, ndtr

from .._persistence import stored
from .._utils.arrays import Array
from .._utils.compiled import compiled
from ..bounds._kl import kl_inverse
from .evidence import Evidence

BUDGETS = (0, 1, 2, 4, 8, 16)
SHIFTS = np.array([0.0, 0.25, 0.5, 0.75, 1.0, 1.5])
RADII = 2 ** (np.arange(-4, 29) / 4)
_REACH, _STEPS = 8, 256
# Candidates are kept if they can win for some delta above exp(-_MAX_NATS).
_MAX_NATS = 25


@cache
def _normal_table() -> Array:
    """Phi on a grid, raised so that linear interpolation never falls below it."""
    return ndtr(np.arange(-_REACH * _STEPS, _REACH * _STEPS + 2) / _STEPS) + 0.25 / (8 * _STEPS**2)


@compiled
def _mean_normal(
    table: Array, margins: Array, rates: Array, stretches: Array, shifts: Array
) -> Array:
    out = np.empty((len(shifts), len(stretches)))
    for s in range(len(shifts)):
        for r in range(len(stretches)):
            total = 0.0
            for i in range(len(margins)):
                x = (shifts[s] * rates[i] - stretches[r] * margins[i] + _REACH) * _STEPS
                x = max(x, 0.0) if x < 2 * _REACH * _STEPS else 2.0 * _REACH * _STEPS
                cell = np.uint64(x)
                total += table[cell] + (x - cell) * (table[cell + np.uint64(1)] - table[cell])
            out[s, r] = total / len(margins)
    return out


def gibbs_losses(margins: Array, rates: Array, stretches: Array, shifts: Array) -> Array:
    """The mean of Phi(shift * rates - stretch * margins), rounded up; (shifts, stretches)."""
    return _mean_normal(_normal_table(), margins, rates, stretches, shifts)


@stored("pac_bayes_bound")
@dataclass(frozen=True, eq=False)
class PacBayesBound:
    """Candidate posteriors, each with its loss, its cost in nats and its derandomising factor."""

    n_rows: int
    losses: Array
    costs: Array
    factors: Array

    @classmethod
    def of(cls, n_rows: int, losses: Array, costs: Array, factors: Array) -> "PacBayesBound":
        costs = np.nan_to_num(costs + np.log(2 * np.sqrt(n_rows)), nan=np.inf, posinf=np.inf)
        parts = [np.ravel(part) for part in np.broadcast_arrays(losses, costs, factors)]
        whole = cls(n_rows, *parts)
        # kl^-1 is at least the loss, and at least its value at no loss: a cheap first screen.
        floors = np.maximum(parts[0], -np.expm1(-parts[1] / n_rows)) * parts[2]
        ceiling = whole._values(_MAX_NATS, floors.argsort()[::16]).min()
        # A loss that was rounded up may pass 1, and its floor the ceiling.
        some = cls(n_rows, *(part[floors <= max(ceiling, floors.min())] for part in parts))
        values = some._values(0.0)
        kept = np.flatnonzero(values <= some._values(_MAX_NATS).min())
        kept = kept[np.argsort(values[kept])[:64]]
        return cls(n_rows, some.losses[kept], some.costs[kept], some.factors[kept])

    def _values(self, nats: float, some: Array | slice = slice(None)) -> Array:
        return (
            kl_inverse(self.losses[some], (self.costs[some] + nats) / self.n_rows)
            * self.factors[some]
        )

    def terms(self, nats: float) -> dict[str, float]:
        """The best candidate's terms, where `nats` is ln(1 / delta)."""
        values = self._values(nats)
        best = values.argmin()
        loss, gibbs = min(float(self.losses[best]), 1.0), float(values[best] / self.factors[best])
        return {
            "training loss": loss,
            "complexity": gibbs - loss,
            "derandomisation": float(values[best]) - gibbs,
        }


def mixture(norms: Array, budget: int) -> tuple[Array, float]:
    """A budget's mixture t, which lowers sum |f_m|^2 / t_m greedily, and its length in nats."""
    count = len(norms)
    counts, used = np.full(count, 0.25 / count), np.flatnonzero(norms)
    for _ in range(budget):
        gains = norms[used] ** 2 / (counts[used] * (counts[used] + 1))
        counts[used[gains.argmax()] if len(used) else 0] += 1
    description_length = gammaln(budget + count) - gammaln(budget + 1) - gammaln(count)
    return counts / counts.sum(), float(description_length)


def fixed_prior_bound(evidence: Evidence, description_length: float) -> PacBayesBound:
    bounded = np.isfinite(evidence.suprema).all()
    shifts = SHIFTS if bounded else SHIFTS[:1]
    losses, costs, factors = [], [], []
    budgets = BUDGETS if len(evidence.norms) > 1 else BUDGETS[:1]  # one kernel has one mixture
    for budget in budgets:
        t, code = mixture(evidence.norms, budget)
        k = max(float(t @ evidence.centre_norms), 0.0)
        spreads = np.maximum(t @ evidence.diagonals - 2 * (t @ evidence.centre_products) + k, 0)
        tau = np.clip(0.25 * np.sqrt(spreads.mean()), 1e-6, 2)
        stretches = RADII / (
            np.sqrt((evidence.norms**2 / t).sum()) or abs(evidence.intercept) or 1.0
        )
        divergence = RADII**2 / 2 + np.log(2 / tau) - 0.5
        divergence += (tau**2 + (stretches * evidence.intercept) ** 2 + k) / 8
        top = t @ evidence.suprema if bounded else 1.0
        widest = np.sqrt((top + k if evidence.non_negative else (top**0.5 + k**0.5) ** 2) + tau**2)
        rates = 1 / np.sqrt(spreads + tau**2)
        losses.append(gibbs_losses(evidence.margins * rates, rates, stretches, shifts))
        costs.append([divergence + code + np.log(len(budgets) * len(shifts)) + description_length])
        factors.append(1 / ndtr(shifts / widest)[:, None])
    return PacBayesBound.of(len(evidence.margins), *map(np.array, (losses, costs, factors)))
