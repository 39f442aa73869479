"""What a user must be told of a fit."""

from collections.abc import Collection

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from .._data.hashing import row_keys
from .._model.views import Views
from .._utils.arrays import Array
from . import entries
from .params import Params
from .result import Fit, SearchResult
from .rows import Rows

_MAX_CAUTIONS = 8
# A rough cost of an exact fit, for each pair of rows: one part for each view, and one for so many
# columns. It is that of the hinge loss on two cores; other losses take longer.
_SECONDS_PER_PAIR, _COLUMNS_PER_PART = 2e-8, 300
_LONG_SECONDS = 120


def indefinite_message(views: Views, indefinite: Array) -> str:
    names = [views.kernel_names[m] for m in np.flatnonzero(indefinite)[:5]]
    return (
        f"Kernel {', '.join(map(repr, names))} is not positive semi-definite, so neither the "
        "optimum nor the error rate can be certified. Replace the kernel, or clip its Gram's "
        "negative eigenvalues."
    )


def data_warnings(cautions: tuple[str, ...]) -> list[Warning]:
    """The first few of the kernels' cautions, and a count of the others."""
    texts = list(cautions[:_MAX_CAUTIONS])
    if len(cautions) > _MAX_CAUTIONS:
        texts[-1] += f" ({len(cautions) - _MAX_CAUTIONS} more such warnings are not shown.)"
    return [UserWarning(text) for text in texts]


def long_fit_notice(params: Params, rows: Rows) -> Warning | None:
    """What to say before an exact fit that will take many minutes."""
    if not params.gram_kind.is_exact or entries.is_precomputed(params.kernels):
        return None
    width = 0 if sparse.issparse(rows.X) else rows.schema.attributes().get("n_features_in_", 0)
    rate = _SECONDS_PER_PAIR * (
        len(entries.live_entries(params.kernels)) + width / _COLUMNS_PER_PART
    )
    if rate * np.count_nonzero(rows.weights) ** 2 < _LONG_SECONDS:
        return None
    count = len(np.unique(row_keys(rows.X)[rows.weights > 0]))  # identical rows are merged
    if rate * count**2 < _LONG_SECONDS:
        return None
    return UserWarning(
        f"An exact fit of {count:,} distinct rows may take {rate * count**2 / 60:,.0f} minutes or "
        "more, since its time grows with their square. Pass approximation_rank=500 for a fit that "
        "is linear in the rows, or verbose=1 to follow this one."
    )


def _unfinished_message(fit: Fit, settable: Collection[str]) -> str:
    params = fit.params
    start = f"The solver stopped after {fit.n_iter} steps at a duality gap of {fit.gap:.3g}"
    if "tol" not in settable:
        return (
            f"{start}, above its aim of {params.tol:g}. The model works, but is certified only to "
            "that gap. Look for extreme sample weights or targets."
        )
    remedy = "Scale the features" + ", lower C" * ("C" in settable)
    remedy += ", lower Cs" * ("Cs" in settable)
    remedy = "Raise max_iter" if fit.n_iter >= params.max_iter else remedy
    return f"{start}, above tol={params.tol:g}. {remedy}, or raise tol."


def fit_warnings(result: SearchResult, settable: Collection[str]) -> list[Warning]:
    """Their advice names only the estimator's own parameters, which are `settable`."""
    fit, params = result.fit, result.fit.params
    found = [*data_warnings(fit.sample.views.kernel.cautions), *result.warnings]
    if fit.indefinite.any():
        found.append(UserWarning(indefinite_message(fit.sample.views, fit.indefinite)))
    elif not fit.gap <= params.tol:
        found.append(ConvergenceWarning(_unfinished_message(fit, settable)))
    return list({str(warning): warning for warning in found}.values())
