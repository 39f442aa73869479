"""The scale on which a regression's scores are fitted, and the way back to the targets' mean.

A skewed target, such as a price, is often a product of effects, with more noise where it is large.
On its cube root the effects nearly add up, and the noise is more even. `choose_C_and_scale` takes
that root if it lowers the held-out squared error of the targets as they are given.

`to_predictions` then maps the final fit's scores to predictions. On either scale it draws them
towards a constant, since a small held-out gain may be due to chance.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._fit.fit import Fit, Rescaling
from .._fit.tasks import CubeRoot, Regression
from .._model.model import Cube
from .._utils.arrays import Array
from .._validation.held_out import HeldOutScores, Validation
from .choose_c import CGrid, choose_C

# The root must lower the held-out squared error by this share, since it costs a second search.
# The gain must also be this many standard errors: a lucky one can raise the error by 4%, and
# asking for twice as many missed a true gain of 7%.
_LEAST_GAIN, _LEAST_Z = 0.01, 0.5
# `_Cubes.of` weighs a row by 1 / (its cube's size + this share of the mean size).
_WEIGHT_FLOOR = 0.05


def choose_C_and_scale(validation: Validation, grid: CGrid) -> tuple[Validation, Array]:
    """Choose C, and whether to fit a skewed target's cube root. Return that task's validation too.

    The root is tried at the C that suits the target itself, and gets a search of its own only if it
    wins there. Any task but the squared error of one target keeps its scale.
    """
    task, sample = validation.task, validation.sample
    C = choose_C(validation, grid)
    if not isinstance(task, Regression) or task.loss != "squared_error" or task.targets is not None:
        return validation, C
    if (root := CubeRoot.of(sample.y, sample.weights)) is None:
        return validation, C
    plain = validation.nearest(C)
    rooted = validation.for_task(replace(task, root=root), plain.kernel_weights)
    on_root = rooted.at(float(C[0]))
    if not _is_better(_Cubes.of(root, on_root), plain):
        return validation, C
    grid = grid.from_value(float(C[0]), validation.unit_weight)
    return rooted, choose_C(rooted, grid, unit=1)


class _Cubes(NamedTuple):
    """Held-out predictions from a cube root: ``mean + slope * (roots^3 - mean_cube)``.

    The cube of a mean root lies nearer to the root's origin than the mean target does. So the cubes
    go through a straight line, which is fitted to the held-out targets and keeps their total.
    """

    roots: Array
    slope: float
    mean_cube: float
    mean: float

    @classmethod
    def of(cls, root: CubeRoot, held_out: HeldOutScores) -> "_Cubes":
        """Fit the line, with less weight on the large cubes, whose targets have more noise.

        With equal weights a few of those would tilt the line, and bias all the small predictions.
        """
        roots, shares = root.roots(held_out.scores[:, 0]), held_out.shares
        sizes = np.abs(roots**3)
        weights = shares / (sizes + _WEIGHT_FLOOR * shares @ sizes + 1e-300)
        x = roots**3 - np.average(roots**3, weights=weights)
        slope = max(weights @ (x * held_out.y), 0) / (weights @ x**2 + 1e-300)
        return cls(roots, slope, float(shares @ roots**3), float(shares @ held_out.y))

    @property
    def predictions(self) -> Array:
        return self.mean + self.slope * (self.roots**3 - self.mean_cube)


def _is_better(cubes: _Cubes, plain: HeldOutScores) -> bool:
    """Tell whether the cubes have clearly less squared error than the same rows' `plain` scores."""
    shares, errors = plain.shares, (plain.y - plain.scores[:, 0]) ** 2
    gains = errors - (plain.y - cubes.predictions) ** 2
    deviations = shares * (gains - shares @ gains)
    if plain.groups is None:
        standard_error = np.sqrt(np.sum(deviations**2 / plain.entry_draws))
    else:
        standard_error = np.linalg.norm(np.bincount(plain.groups, deviations))
    return bool(shares @ gains > max(_LEAST_GAIN * shares @ errors, _LEAST_Z * standard_error))


class Predictions(NamedTuple):
    """How a regression's solved scores become predictions, in the user's units."""

    rescaling: Rescaling  # It gives the model's scores.
    cube: Cube | None  # It maps those to predictions, if a cube root was fitted.
    held_out: Array  # The predictions that the held-out scores stand for.
    is_unexplained: Array  # A mask of the targets of which the model explains at most half.


def to_predictions(fit: Fit, held_out: HeldOutScores, units: Rescaling) -> Predictions:
    """Return the maps from a fit's scores to predictions. `units` undoes the standardising.

    The scores are multiplied by `HeldOutScores.trusted_share`, which is near 1 for a large gain
    over a constant. The intercepts are fitted again, so that the predictions still add up to the
    targets' total.
    """
    task = fit.task
    assert isinstance(task, Regression)
    if task.root is not None:
        return _from_root(fit, task.root, held_out, units)
    loss, targets = task.loss_type, task.columns(held_out.y)
    constants = [problem.best_intercept(np.zeros(len(problem.rows))) for problem in fit.problems]
    losses = loss.criterion(targets, held_out.scores)
    trust, is_unexplained = _trust(losses, loss.criterion(targets, np.array([constants])), held_out)
    solved = zip(trust, fit.problems, fit.iterates, strict=True)
    intercepts = [problem.best_intercept(share * at.scores) for share, problem, at in solved]
    # The two affine maps are composed: first the shrinking, and then the units.
    factors = units.factors * trust
    shifts = units.factors * (intercepts - trust * fit.intercepts) + units.shifts
    predictions = loss.inverse_link(factors * held_out.scores + shifts)
    return Predictions(Rescaling(factors, shifts), None, predictions, is_unexplained)


def _from_root(fit: Fit, root: CubeRoot, held_out: HeldOutScores, units: Rescaling) -> Predictions:
    """Do what `to_predictions` does, for a fit of a cube root.

    Here it is the held-out predictions that add up to their targets' total.
    """
    cubes = _Cubes.of(root, held_out)
    roots, y = cubes.roots, held_out.y[:, None]
    errors = (y - cubes.predictions[:, None]) ** 2
    trust, is_unexplained = _trust(errors, (y - cubes.mean) ** 2, held_out)
    factor = max(trust[0] * cubes.slope, 1e-12) * units.factors[0]
    shift = units.factors[0] * cubes.mean + units.shifts[0] - factor * cubes.mean_cube
    # The model's scores are put in about the targets' units, by the mean derivative of the cube.
    unit = 3 * factor * (held_out.shares @ roots**2)
    at_intercept = float(root.roots(fit.intercepts)[0])
    cube = Cube(shift + factor * at_intercept**3, unit, at_intercept, factor, shift)
    factors = np.array([unit * root.std])
    rescaling = Rescaling(factors, cube.centre - factors * fit.intercepts)
    return Predictions(rescaling, cube, shift + factor * roots[:, None] ** 3, is_unexplained)


def _trust(losses: Array, of_constant: Array, held_out: HeldOutScores) -> tuple[Array, Array]:
    """Return the factor that shrinks each target's scores, and a mask of poorly explained targets.

    `losses` and `of_constant` are the held-out rows' losses under the model and under a constant.
    The mask marks where factor * gain is at most half of the constant's loss.
    """
    shares, gains = held_out.shares, of_constant - losses
    # Under heavy-tailed noise, extreme targets that happen to be neighbours predict each other, so
    # the observation with the largest gain is left out. Otherwise over twice as many small tables
    # would be 5% worse than a constant.
    gain = shares @ gains - (gains * (shares / held_out.entry_draws)[:, None]).max(axis=0)
    # For the squared error and the Poisson deviance, gain / (2 * mean loss) is about the gain in
    # log likelihood, in nats.
    trust = held_out.trusted_share(gain / (2 * shares @ losses + 1e-30))
    return trust, trust * (shares @ gains) <= shares @ of_constant / 2
