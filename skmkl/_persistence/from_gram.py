"""How the four predictors of formats 1 to 3 become lists of terms."""

from typing import Any

import numpy as np

from . import Retired, State, build, converts


def _predictor(terms: list[Any], n_problems: int, rows: Any, basis: str) -> Any:
    used = [term for term in terms if term.weights.any()]
    return build(4, "predictor", terms=used, n_problems=n_problems, rows=rows, basis=basis)


@converts("support_vectors", before=4)
def _support_vectors(state: State) -> Any:
    term = build(4, "support_term", bank=state.pop("kernel"), **state)
    return _predictor([term], len(term.coef), term.support, "support")


@converts("stack_columns", before=4)
def _stack_columns(state: State) -> Any:
    term = build(4, "stack_term", bank=state.pop("kernel"), **state)
    no_rows = build(4, "prepared_rows", parts=[], rows=np.arange(0))
    return _predictor([term], len(term.coef), no_rows, "support")


@converts("landmark_expansions", before=4)
def _landmark_expansions(state: State) -> Any:
    """Each problem listed its kernels, and a vector of coefficients or of slopes for each."""
    landmarks, terms = state["landmarks"], []
    functions = [dict(zip(*function, strict=True)) for function in state["functions"]]
    for index, part in enumerate(state["kernel"].parts_):
        weights = np.array([[1.0 * (m in one) for m in part.positions] for one in functions])
        if not len(members := np.flatnonzero(weights.any(axis=0))):
            continue
        zeros = next(0 * one[m] for one in functions for m in part.positions if m in one)
        coef = np.array([[one.get(m, zeros) for m in part.positions[members]] for one in functions])
        common = {"weights": weights, "part": part, "index": index}
        if state["is_exact"][part.positions[0]]:
            sums = build(4, "feature_sums", kernel=part.kernel, training=None)
            terms.append(build(4, "exact_sum_term", **common, rows_or_sums=sums, coef=coef[:, 0]))
        else:
            fields = {"members": members, "landmarks": landmarks.part(index), "coef": coef}
            terms.append(build(4, "landmark_term", **common, **fields))
    return _predictor(terms, len(functions), landmarks, "landmarks")


@converts("sums_summary", before=4)
def _summary(state: State) -> Retired:
    return Retired(state)


@converts("cell_expansions", before=4)
def _cell_expansions(state: State) -> Any:
    """Their cells list every row, and not only the first row of each point."""
    support, coef, terms = state["support"], state["coef"], []
    for index, part in enumerate(state["kernel"].parts_):
        weights, rows = state["weights"][:, part.positions], support.parts[index]
        common = {"part": part, "index": index}
        if layout := state["layouts"].get(index):
            of_cells = weights * np.isin(np.arange(weights.shape[1]), layout.members)
            outside = state["expansions"][index].transpose(0, 3, 1, 2)
            fields = {"layout": layout, "support": rows, "coef": coef, "outside": outside}
            terms.append(build(4, "cell_term", weights=of_cells, **common, **fields))
            weights = weights - of_cells
        fields = {"rows_or_sums": rows, "coef": coef}
        if summary := state.get("summaries", {}).get(index):
            fields = {"rows_or_sums": summary.sums, "coef": summary.statistics}
        terms.append(build(4, "exact_sum_term", weights=weights, **common, **fields))
    return _predictor(terms, len(coef), support, "cells")
