"""The chaos bound with the norm that the fit really has, an intercept and a free margin."""

from dataclasses import dataclass

import numpy as np

from .._persistence import stored
from .._utils.arrays import Array, conjugate, p_norm
from .evidence import BinaryFit, Evidence

RADII = 2 ** (np.arange(40) / 4)


@stored("chaos_bound")
@dataclass(frozen=True, eq=False)
class ChaosBound:
    """Enough to state the bound at any confidence."""

    n_rows: int
    description_length: float  # nats paid for choices made on the rows
    ramps: Array  # the ramp loss at each radius
    cells: Array  # |j|, the intercept's cell at each radius
    trace: float
    mean_upper: float  # the mean of |U+|_q over the draws
    second_moment: float  # v
    n_draws: float  # infinite if they were enumerated

    def terms(self, nats: float) -> dict[str, float]:
        """The best radius's terms, where `nats` is ln(1 / delta)."""
        n, nats = self.n_rows, nats + self.description_length
        upper = np.sqrt(self.second_moment)
        if self.n_draws:
            allowance = np.sqrt(2 * self.second_moment * (np.log(10) + nats) / self.n_draws)
            upper = min(upper, self.mean_upper + allowance)
        complexity = 2 * RADII * np.sqrt((self.trace + 2 * upper) / n) + 0.5 / np.sqrt(n)
        union = np.log(60 / 0.9 * (self.cells + 1) * (self.cells + 2))
        confidence = np.sqrt(2 * (union + nats) / n)
        best = np.nan_to_num(self.ramps + complexity + confidence, nan=np.inf).argmin()
        terms = self.ramps[best], complexity[best], confidence[best]
        names = ("training loss", "complexity", "confidence")
        return {
            name: float(np.nan_to_num(t, nan=np.inf, posinf=np.inf))
            for name, t in zip(names, terms, strict=True)
        }


def chaos_bound(evidence: Evidence, p: float, description_length: float) -> ChaosBound:
    q, draws, n = conjugate(p), evidence.draws, len(evidence.margins)
    size = p_norm(evidence.norms, 2 - 2 / (p + 1)) or abs(evidence.intercept) or 1.0
    # The mean of clip(1 - r z / B, 0, 1) for every r, from one sort.
    margins = np.sort(np.maximum(evidence.margins, 0)) / size
    inside = margins.searchsorted(1 / RADII)
    ramps = (inside - RADII * np.r_[0, margins.cumsum()][inside]) / n
    traces = evidence.diagonals.mean(axis=1)
    moments = traces**2 / 2 if draws is None else draws.second_moments
    return ChaosBound(
        n_rows=n,
        description_length=description_length,
        ramps=ramps,
        cells=np.minimum(np.abs(np.round(2 * RADII * evidence.intercept / size)), 1e150),
        trace=float(p_norm(traces, q)),
        mean_upper=0.0 if draws is None else float(p_norm(np.maximum(draws.values, 0), q).mean()),
        second_moment=float(len(traces) ** max(0, 2 / q - 1) * moments.sum()),
        n_draws=0 if draws is None else np.inf if draws.exact else len(draws.values),
    )


def variants(binary: BinaryFit) -> list[ChaosBound]:
    p = binary.fit.params.weighting.enclosing_p
    return [chaos_bound(evidence, p, nats) for evidence, nats in binary.versions]
