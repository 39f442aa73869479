"""How the states of formats 1 to 3 become those of format 4.

Each conversion returns a state or an object that predicts as the old one did, and its docstring
says what the old formats did. A field that was merely added needs only a call of `_added`. An
object's children are converted before it. This module imports no live class: it finds them by their
tags.
"""

import hashlib
import math
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches

from . import CLASSES, Retired, State, build, converts, stored

_MAX_RUNS = 512
_STRINGS_AT_ONCE = 256
_ESTIMATORS = "svc", "svc_cv", "svr", "gaussian_width_svc", "one_class_svm"


# Fields that were added, with the values under which an old model predicts as it did.


def _added(tag: str, *, before: int, **values: Any) -> None:
    """Give these values to the fields that a state lacks, if its format is before `before`."""
    converts(tag, before=before)(lambda state: values | state)


# A column of text always had the same size beside the other kernels.
_added("table_text", before=4, emphasis=2.0)
# No cell was read as a gap for being implausible.
_added("table_trend", before=4, plausible_=np.array([-np.inf, np.inf]))
# Rescaling was not a parameter.
_added("gaussian_bank", before=4, rescale=False)
# The columns' variances were not kept, and counted as 1.
_added("metric_gaussian", before=2, variances_=np.array(1.0))
# At first, the mean was over all the rows.
_added("mean_imputed", before=4, max_rows=None)
# At first, nothing was recorded of the transformer's use of the labels.
_added("transformed", before=4, _saw_labels=False, _cross_fitted=False)
# Cells were cut by the coordinates alone.
_added("cell_layout", before=4, level_features=np.zeros(0, np.intp), tie_break=0.0)
# The first rows were not kept, and in format 1 neither was a checksum of the labels.
_added("row_sketch", before=4, label_checksum=None, leading=None, leading_checksum=None)
# At first, there was only one target.
_added("svr", before=4, share_weights=True)
# At first, there was only one loss.
_added("auto_regressor", before=4, loss="squared_error")
# At first, there were no sets of labels, and no rows were recognised.
_added("certified_classifier", before=4, _sets=None, _row_sketch=None)
# At first, intervals were not adaptive, and no rows were recognised.
_added("certified_regressor", before=4, adaptive=False, _point_width=0.0, _row_sketch=None)
# At first, intervals were not limited below.
_added("certified_regressor", before=4, _least_target=-math.inf)


# Kernels, and the coding of tables.


@stored("text_vectoriser_of_format_3")
@dataclass(frozen=True, eq=False)
class RunVectoriser:
    """Turns strings into the TF-IDF vectors of their 512 heaviest runs of 2 to 4 characters."""

    hashes: np.ndarray
    rarities: np.ndarray

    def __call__(self, strings: list[str]) -> Any:
        parts = (strings[part] for part in gen_batches(len(strings), _STRINGS_AT_ONCE))
        return sparse.vstack([self._vectors(part) for part in parts], "csr")

    def _vectors(self, strings: list[str]) -> Any:
        from sklearn.feature_extraction.text import HashingVectorizer  # slow to import

        counter = HashingVectorizer(
            analyzer="char_wb",
            ngram_range=(2, 4),
            n_features=2**24,
            alternate_sign=False,
            norm=None,
        )
        encodable = (string.encode(errors="replace").decode() for string in strings)
        counts = counter.transform(unicodedata.normalize("NFKC", one) for one in encodable)
        columns = self.hashes.searchsorted(counts.indices)
        values = (1 + np.log(counts.data)) * self.rarities[columns]
        values[self.hashes[columns] != counts.indices] = 0
        for row in np.flatnonzero(np.diff(counts.indptr) > _MAX_RUNS):
            own = values[counts.indptr[row] : counts.indptr[row + 1]]
            # Any other way to break ties would change the model's predictions.
            n_dropped = len(own) - _MAX_RUNS
            own[np.argpartition(own, n_dropped)[:n_dropped]] = 0
        shape = counts.shape[0], len(self.hashes)
        vectors = sparse.csr_array((values, columns.astype(np.int32), counts.indptr), shape=shape)
        vectors.eliminate_zeros()
        return normalize(vectors, copy=False)


@converts("text", before=4)
def _text(state: State) -> State:
    """Text was read as runs of characters, without words."""
    if "grams_" in state:
        state["vectoriser_"] = RunVectoriser(state.pop("grams_"), state.pop("rarities_"))
    return state


def _digest_of_fraction(level: Any) -> int:
    """Hash a fraction in single precision, as format 4 does."""
    form = ascii(float(np.float32(level))).encode()
    digest = hashlib.blake2b(form, digest_size=8, person=b"loose").digest()
    return int.from_bytes(digest, "little", signed=True)


def _levels(codes: dict[Any, int], new_share: float) -> Any:
    """Build `Levels` that match as they did: exactly, but for Unicode forms and precision."""
    strings = [level for level in codes if isinstance(level, str)]
    composed = {level: unicodedata.normalize("NFC", level) for level in strings}
    fractions = {
        level: _digest_of_fraction(level)
        for level in codes
        if isinstance(level, float | np.floating) and not float(level).is_integer()
    }

    def unshared(forms: dict) -> dict:
        counts = Counter(forms.values())
        return {form: codes[level] for level, form in forms.items() if counts[form] == 1}

    levels: Any = object.__new__(CLASSES["levels"])
    levels.count = len(codes)
    levels.n_strings = len(strings)
    levels.are_words = len(strings) == len(codes.keys() - {None})
    levels.codes = unshared(composed) | codes
    levels.new_share = new_share
    levels.digests = unshared(fractions)
    return levels


@converts("table_column", before=4)
def _table_column(state: State) -> State:
    """The levels were a plain dict, and no text was read as numbers or dates."""
    levels = _levels(state.pop("codes"), state.pop("new_share", 0.0))
    defaults = {"zone": None, "offsets": None, "gap_share": 1.0, "gaps": "marks"}
    return defaults | state | {"levels": levels if state["kind"] == "level" else None}


@converts("table_coding", before=4)
def _table_coding(state: State) -> State:
    """The coding kept its warnings, which the bank now keeps."""
    state.pop("cautions", None)
    return state


@converts("table_scale", "table_sparse_coding", "table_trend", "table_text", before=4)
def _table_parts(state: State) -> State:
    """The units of numbers had other names, and every kernel was told if its view may be absent."""
    names = {"spread": "std", "spreads": "sizes", "spreads_": "stds_"}
    return {names.get(key, key): value for key, value in state.items() if key != "may_be_absent"}


@converts("table_bank", before=4)
def _table_bank(state: State) -> Any:
    """A fitted bank was just the four metric kernels, which are now its first part."""
    state = {"neighbours": True, "tempered": False} | state
    if "coding_" not in state:
        return state
    names = "coding_", "metric_", "rates_", "relevances_", "uses_labels", "uncovered"
    kernel = build(4, "table_metric_kernels", **{name: state.pop(name) for name in names})
    part = build(4, "part", name="table", kernel=kernel, columns=None, positions=np.arange(4))
    return build(4, "table_bank", **state).join([part])


@converts("one_hot_encoding", before=4)
def _one_hot_encoding(state: State) -> State:
    """The levels were plain lists, and no text was read as numbers."""
    state.pop("cautions", None)
    shares = state.pop("new_shares", None) or [0.0] * len(state["levels"])
    levels = [
        _levels({level: code for code, level in enumerate(own)}, share)
        for own, share in zip(state["levels"], shares, strict=True)
    ]
    return state | {"levels": levels, "has_written_numbers": False}


@converts("gaussian_bank", "metric_gaussian", before=4)
def _gaussian_encoding(state: State) -> State:
    """No column was rescaled, and a level that was not seen in training was encoded as zeros."""
    fitted = {"factors_": None} if "encoder_" in state else {}
    return state | fitted | {"_marks_new_levels": False}


@converts("part", "cell_layout", "mean_imputed", "transformed", before=4)
def _holder_of_table_bank(state: State) -> State:
    """Replace a fitted table bank inside a model by its first part, the four metric kernels.

    An old bank had only those kernels, and the model's stored rows are in the form that they read.
    """
    # A part and a cell layout call their kernel `kernel`, and the two wrappers `kernel_`.
    name = "kernel" if "positions" in state or "partitions" in state else "kernel_"
    bank: Any = state.get(name)
    plain: Any = CLASSES["table_bank"]
    if isinstance(bank, plain):
        methods = "prepare", "stack", "diagonal", "combine", "products"
        if any(getattr(type(bank), method) is not getattr(plain, method) for method in methods):
            raise ValueError(f"{type(bank).__name__} overrides TableBank's values. Fit it again.")
        state[name] = bank.parts_[0].kernel
    return state


# The four kinds of predictor, which are now lists of terms.


def _predictor(terms: list[Any], n_problems: int, rows: Any, basis: str) -> Any:
    """Build a predictor from those terms that have weight."""
    used = [term for term in terms if term.weights.any()]
    return build(4, "predictor", terms=used, n_problems=n_problems, rows=rows, basis=basis)


@converts("support_vectors", before=4)
def _support_vectors(state: State) -> Any:
    """The whole function was one sum over the support vectors."""
    term = build(4, "support_term", bank=state.pop("kernel"), **state)
    return _predictor([term], len(term.coef), term.support, "support")


@converts("stack_columns", before=4)
def _stack_columns(state: State) -> Any:
    """The whole function was one sum over columns of the precomputed stack."""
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


# Models and estimators.


@converts("baseline_hazard", before=4)
def _baseline_hazard(state: State) -> State:
    """Scores were not corrected for ties, and times were compared exactly."""
    margins = np.zeros(len(state["event_times"]))
    return state | {"margins": margins, "knots": np.zeros(1), "corrections": np.zeros(1)}


@converts("spread", before=4)
def _spread(state: State) -> State:
    """Rows counted as independent, and there were no atoms, no blurred ranks and no tree."""
    return state | {
        "groups": np.arange(len(state["weights"])),
        "atoms": np.full(state["residuals"].shape, np.nan),
        "rank_blur": 0.0,
        "finds_jumps": False,
    }


@converts("model", before=4)
def _model(state: State) -> State:
    """A model held a copy of the estimator's attributes, and a field for each kind of link."""
    attributes = state.pop("attributes")
    loss, noise = state.pop("loss", "squared_error"), state.pop("spread", None)
    multiclass, baseline = state.pop("multiclass"), state.pop("baseline", None)
    link = multiclass or baseline
    if link is None and "offset_" not in attributes:
        link = build(4, "regression_link", loss=loss, noise=noise, cube=None)
    kept = {"intercepts": attributes["intercept_"], "link": link}
    kept["view_importances"] = attributes["view_importances_"]
    return {"resolution": 0.0, "imputer": None} | state | kept


@converts(*_ESTIMATORS, "auto_classifier", "auto_regressor", "auto_survival", before=4)
def _estimator(state: State) -> State:
    """An estimator held what it now reads from its model, and predicted by its own `intercept_`."""
    if "intercept_" in state:
        object.__setattr__(state["_model"], "intercepts", state.pop("intercept_"))
    return {name: state[name] for name in state if name not in ("view_importances_", "offset_")}


# Reports of bounds, and the certified wrappers' sets of labels.


@converts("bound_family", "trivial_bound", "sums_summary", before=4)
def _retired(state: State) -> Retired:
    """These classes are gone. The conversions of their owners read their attributes."""
    return Retired(state)


@converts("binary_bounds", before=4)
def _binary_bounds(state: State) -> State:
    """A problem that was skipped held a trivial bound, which had no attributes."""
    return state if vars(state["variants"]["chaos"][0]) else state | {"variants": {}}


@converts("support_bound", before=4)
def _support_bound(state: State) -> State | Retired:
    """A bound that did not apply held the reason, which is also the first of the report's notes."""
    return Retired(state) if state.pop("obstacle") else state


@converts("bound_report", before=4)
def _bound_report(state: State) -> State:
    """Every row was counted as a draw, and each family of bounds had a record of its own.

    Before the support bound was added, the two guarantees had half of delta each.
    """
    state |= {"n_copies": 0, "errors_on_copies": 0.0}
    state = {key: state[key] for key in state.keys() - {"terms", "_chosen_terms"}}  # cached
    families = {name: vars(family) for name, family in state.pop("families").items()}
    shares = {name: f.get("share", 0.5) for name, f in families.items() if f["is_guarantee"]}
    support = (state.pop("joint", None) or {}).get("support")
    state["support_bound"] = None if isinstance(support, Retired) else support
    unknown = {"baseline": math.nan, "balanced_span": math.nan}
    return unknown | {"span_method": "span", "shares": shares} | state


@converts("holdout_report", "interval_report", before=4)
def _holdout_report(state: State) -> State:
    """Copies were not counted. Before format 3 there were no subgroups, doubts or sets either."""
    of_kind = {"levels": None} if "radius" in state else {"set_misses": None, "set_size": None}
    defaults = {"n_copies": 0, "unmet": (), "by_subgroup": (), "is_drawn": True, "doubts": ()}
    return defaults | of_kind | state


@converts("label_sets", before=4)
def _label_sets(state: State) -> State:
    """The probabilities were stored, and the cutoff was lowered for rounding each time."""
    return {"scores": -(1 - 1e-9) * state.pop("probabilities")} | state
