"""Rows that are strings or other objects."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.utils import get_tags
from small_tables import WORDS, X, decisions, shared_letters, svc, y

from skmkl.kernels import Spectrum


def test_strings_in_a_list_or_a_column():
    model = svc([Spectrum(2), "spectrum"], p=2, tol=1e-8)
    stack = np.dstack([Spectrum(2)(WORDS), Spectrum(3)(WORDS)])
    on_stack = clone(model).set_params(kernels="precomputed")
    expected, folds = decisions(on_stack, stack), cross_val_score(on_stack, stack, y)
    for rows in (WORDS, tuple(WORDS), np.array(WORDS), pd.Series(WORDS), pl.Series(WORDS)):
        assert_allclose(decisions(model, rows), expected, atol=1e-3)
    assert_array_equal(cross_val_score(model, WORDS, y), folds)
    model.set_params(kernels=[("two", Spectrum(2), "dna"), ("three", "spectrum", ["dna"])])
    for library in (pd, pl):
        table = library.DataFrame({"other": X[:, 0], "dna": WORDS})
        assert_allclose(decisions(model, table), expected, atol=1e-3)


def test_objects_reach_a_callable_unconverted():
    sets, model = [set(word[-5:]) for word in WORDS], svc([shared_letters], tol=1e-8)
    gram = np.array(shared_letters(sets, sets))
    expected = cross_val_score(svc("precomputed", tol=1e-8), gram, y, cv=3)
    assert_array_equal(cross_val_score(model, sets, y, cv=3, error_score="raise"), expected)
    assert get_tags(model).input_tags.string
    assert not get_tags(svc([shared_letters, "rbf"])).input_tags.string


@pytest.mark.parametrize(
    "rows", ["ACGT", [], pd.DataFrame({"dna": WORDS}), np.array(WORDS)[:, None], {"ACGT": 1}]
)
def test_what_a_list_model_would_misread_is_refused(rows):
    model = svc("spectrum").fit(WORDS, y)
    with pytest.raises(ValueError, match="one item for each row"):
        model.predict(rows)
    if not isinstance(rows, str):
        with pytest.raises(ValueError, match="one item for each row"):
            model.kernel_(rows)


def test_rows_may_refer_to_themselves():
    nodes = [{"x": row} for row in X]
    for node in nodes:
        node["parent"] = node
    model = svc([lambda A, B: [[a["x"] @ b["x"] for b in B] for a in A]], tol=1e-8)
    assert_allclose(decisions(model, nodes), decisions(svc("linear", tol=1e-8), X), atol=1e-3)
