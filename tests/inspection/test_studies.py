"""What real studies bring: covariates, views that are absent for a reason, and mixing steps."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from skmkl import AutoKernelClassifier, AutoKernelRegressor, CertifiedClassifier, MultiKernelSVC
from skmkl.inspection import (
    ContributionDisplay,
    ViewSignificanceDisplay,
    association_test,
    view_significance,
)

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 6))
Y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=300) > 0
VIEWS = {"signal": [0, 1], "noise": [2, 3], "other": [4, 5]}


def test_covariates_are_in_every_fit():
    rows = np.column_stack([X[:, :2], X[:, 0] + 0.3 * X[:, 2]])
    model = MultiKernelSVC({"age": [0], "gene": [1], "proxy": [2]})
    plain, given = (view_significance(model, rows, Y, covariates=c) for c in (None, ["age"]))
    assert "proxy" in plain.significant_alone and given.significant_alone == ["gene"]
    assert list(given.p_added) == ["gene", "proxy"] and given.covariates == ("age",)
    assert given.chance == pytest.approx(plain.score_alone["age"])
    assert given.score_all == plain.score_all and given.p_added["gene"] == plain.p_added["gene"]
    assert plain.interval_all[0] < plain.score_all < plain.interval_all[1]
    assert plain.score_all > 0.9 and "covariates ['age']" in repr(given)
    assert "covariates" in ViewSignificanceDisplay(given).plot().ax_[0].get_title()
    for bad, message in (["sex"], "names of views"), (["age", "gene", "proxy"], "Every view"):
        with pytest.raises(ValueError, match=message):
            view_significance(model, rows, Y, covariates=bad)


def test_absence_that_goes_with_the_label_is_no_evidence():
    rows = X[:, 2:].copy()
    rows[np.random.default_rng(1).random(300) < np.where(Y, 0.1, 0.7), :2] = np.nan
    model = AutoKernelClassifier({"absent": [0, 1], "noise": [2, 3]})
    result = view_significance(model, rows, Y, cv=3)
    assert "lack the views ['absent']" in result.notes[0]
    assert not association_test(rows, Y, model.views).significant
    assert not result.significant_alone and not result.significant_added
    assert (
        abs(result.score_added["noise"]) < 0.12 and abs(result.score_alone["absent"] - 0.5) < 0.15
    )


@pytest.mark.parametrize("cls", [AutoKernelClassifier, AutoKernelRegressor])
def test_a_column_of_yes_and_none_needs_no_filling(cls):
    table = pd.DataFrame({"smokes": np.where(Y, "yes", None), "noise": X[:, 2]})
    model = cls({"smokes": ["smokes"], "noise": ["noise"]}).fit(table[:200], Y[:200])
    assert model.score(table[200:], Y[200:]) > 0.95


@pytest.mark.parametrize("as_frame", [False, True])
def test_steps_that_mix_the_views_are_refused(as_frame):
    def tested(*steps):
        rows = np.where(np.random.default_rng(1).random(X.shape) < 0.1, np.nan, X)
        rows = pd.DataFrame(rows, columns=list("abcdef")) if as_frame else rows
        return view_significance(make_pipeline(*steps, MultiKernelSVC(VIEWS)), rows, Y, cv=2)

    for steps in [KNNImputer()], [SimpleImputer(), Normalizer()]:
        with pytest.raises(ValueError, match="carry other views' values"):
            tested(*steps)
    separate = make_column_transformer(*[(KNNImputer(), columns) for columns in VIEWS.values()])
    assert tested(separate, StandardScaler()).significant_alone == ["signal"]
    assert tested(SimpleImputer(), PCA()).score_all > 0.8


def test_the_display_marks_an_absent_view():
    model = AutoKernelClassifier(VIEWS).fit(X, Y)
    rows = X[:20].copy()
    rows[3, 2:4] = np.nan
    display = ContributionDisplay.from_estimator(model, rows, row=3)
    labels = [label.get_text() for label in display.ax_.get_yticklabels()]
    assert (
        display.absent == ["noise"] and display.bars_[labels.index("noise\n(absent)")].get_hatch()
    )
    # A predicted part is an average, so it is within the range of the view's real parts.
    parts = model.view_contributions(X)[:, 1, 0]
    assert parts.min() < model.view_contributions(rows)[3, 1, 0] < parts.max()
    assert not ContributionDisplay.from_estimator(model, rows, row=2).absent


def test_the_display_of_columns_through_a_pipeline_and_a_wrapper():
    table = pd.DataFrame(X, columns=list("abcdef"))
    model = make_pipeline(StandardScaler(), CertifiedClassifier(MultiKernelSVC())).fit(table, Y)
    display = ContributionDisplay.from_estimator(
        model, table, row=-1, label=True, by="feature", max_rows=2
    )
    total = display.baseline + sum(display.contributions.values())
    assert total == pytest.approx(model.decision_function(table)[-1])
    assert list(display.contributions) == list("abcdef")
    assert display.ax_.get_yticklabels()[-1].get_text() == "4 other columns"
