"""Stability selection, the displays for a study, and what every display has in common."""

import pickle
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.colors import to_rgba
from plots import assert_readable, drawn_text, row_labels
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest, f_classif
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from skmkl import (
    AutoKernelSurvival,
    CertifiedClassifier,
    GaussianWidthSVC,
    MultiKernelSVC,
    MultiKernelSVR,
    inspection,
)
from skmkl.inspection import ContributionDisplay, SampleMapDisplay, StabilityDisplay, stability

RNG = np.random.default_rng(0)
NAMES = ["$a$ <b>", *(f"gene_{k}" for k in range(1, 30))]
TABLE = pd.DataFrame(RNG.normal(size=(120, 30)), [f"P{k}" for k in range(120)], NAMES)
X = TABLE.to_numpy()
SIGNAL = X[:, 0] + X[:, 20]
Y = np.where(SIGNAL > 0, "$ill$", "well")
TRUE = {NAMES[0], NAMES[20]}
VIEWS = {"first": NAMES[:10], "noise": NAMES[10:20], "last": NAMES[20:]}
OUTCOMES = np.rec.fromarrays([RNG.random(120) < 0.8, np.exp(-SIGNAL)], names="event,time")


class Marginal(ClassifierMixin, BaseEstimator):
    """Ranks the columns by their F statistics, and records the rows of each fit."""

    seen = []

    def fit(self, X, y, groups=None):
        self.seen.append((np.asarray(X), np.asarray(y), groups))
        self.feature_importances_ = f_classif(X, y)[0]
        return self


@pytest.fixture(scope="module")
def result():
    return stability(MultiKernelSVC(VIEWS, bound=None), TABLE, Y, n_resamples=10)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (MultiKernelSVR(bound=None), SIGNAL),
        (AutoKernelSurvival(), OUTCOMES),
        (RidgeClassifier(), 1 * np.c_[SIGNAL > 0, SIGNAL > 1]),
        (Ridge(), np.c_[SIGNAL, -SIGNAL]),
        (DecisionTreeClassifier(max_depth=3, random_state=0), Y),
        (make_pipeline(StandardScaler(), SelectKBest(k=8), MultiKernelSVC(bound=None)), Y),
        (make_pipeline(FunctionTransformer(np.tanh), LogisticRegression()), Y),
        (GridSearchCV(make_pipeline(StandardScaler(), Ridge()), {"ridge__alpha": [1, 9]}), SIGNAL),
        (CertifiedClassifier(make_pipeline(StandardScaler(), LogisticRegression())), Y),
    ],
)
def test_any_model_with_importances_finds_the_true_columns(model, y):
    found = stability(model, TABLE, y, n_resamples=6)
    assert set(found.selected) == TRUE and found.columns == NAMES
    assert found.importances.sum() == pytest.approx(1)


@pytest.mark.parametrize("max_false", [0.3, 1, 4])
def test_the_limit_holds_on_shuffled_labels_with_more_columns_than_rows(max_false):
    counts = []
    for seed in range(20):
        rows = np.random.default_rng(seed).normal(size=(40, 300))
        found = stability(Marginal(), rows, np.arange(40) % 2, max_false=max_false, n_resamples=20)
        counts.append(len(found.selected))
    assert np.mean(counts) <= max_false
    assert found.n_named**2 / ((2 * found.threshold - 1) * 300) == pytest.approx(max_false)
    assert found.frequencies.sum() == pytest.approx(found.n_named)


def test_a_kernel_model_finds_nothing_on_shuffled_labels():
    rows = np.random.default_rng(1).normal(size=(60, 200))
    assert not stability(MultiKernelSVC(bound=None), rows, np.arange(60) % 2).selected


def test_tied_importances_name_no_column():
    found = stability(LogisticRegression(), np.zeros((40, 30)), Y[:40], groups=np.arange(40))
    assert not found.frequencies.any()


@pytest.mark.parametrize("has_groups", [False, True])
def test_halves_are_complementary_and_stratified_and_keep_groups_and_copies_whole(has_groups):
    Marginal.seen.clear()
    origins = np.repeat(np.arange(120), 2)
    rows = X[origins] + has_groups * 1e-3 * RNG.normal(size=(240, 30))
    groups = origins if has_groups else None
    stability(Marginal(), np.c_[origins, rows], Y[origins], n_resamples=4, groups=groups)
    for first, second in zip(Marginal.seen[::2], Marginal.seen[1::2], strict=True):
        assert set(first[0][:, 0]) ^ set(second[0][:, 0]) == set(range(120))
        assert abs(np.sum(first[1] == "well") - np.sum(second[1] == "well")) <= 2
        assert np.array_equal(first[2], first[0][:, 0]) == has_groups


def test_levels_count_for_their_column_and_new_columns_go_by_their_own_names():
    table = TABLE.iloc[:, 1:].assign(site=np.where(Y == "well", "a_b", "c"), scale=X[:, 5] ** 3)
    steps = (OneHotEncoder(), ["site"]), (StandardScaler(), ["scale", *NAMES[1:]])
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    found = stability(model, table, Y, n_resamples=4)
    assert found.selected[0] == "site" and found.columns == list(table)
    found = stability(make_pipeline(PCA(2), LogisticRegression()), X, Y, n_resamples=2)
    assert found.columns == [*range(30), "pca0", "pca1"]


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (MultiKernelSVC({"a": [0, 1, 2], "b": [3, 4, 5]}, bound=None), np.asarray),
        (make_pipeline(make_column_transformer(("passthrough", slice(6))), Marginal()), np.asarray),
        (LogisticRegression(), lambda rows: pd.DataFrame(rows * (np.arange(200) < 6))),
        (SVC(kernel="linear"), lambda rows: sparse.csr_matrix(rows * (np.arange(200) < 6))),
        (ExtraTreesClassifier(5, max_features=1, max_depth=1, random_state=0), np.asarray),
    ],
)
def test_columns_that_no_fit_can_name_and_a_fixed_seed_do_not_loosen_the_limit(model, form):
    rows = form(np.random.default_rng(0).normal(size=(80, 200)))
    assert len(stability(model, rows, np.arange(80) % 2, n_resamples=10).selected) <= 1


def test_a_small_view_of_noise_is_not_selected_and_a_true_column_in_one_is():
    rows = np.random.default_rng(0).normal(size=(120, 150))
    model = MultiKernelSVC({"clinic": [0, 1, 2], "genes": range(3, 150)}, p=2, bound=None)
    assert not stability(model, rows, np.arange(120) % 2, n_resamples=10).selected
    labels = rows[:, 0] + rows[:, 9] > 0
    assert sorted(stability(model, rows, labels, n_resamples=10).selected) == [0, 9]


def test_names_that_only_look_like_a_columns_are_not_credited_to_it():
    table = pd.DataFrame(X[:, :3], columns=["age", "dose_high", "age_genes"])
    notes, doses = np.where(Y == "well", "age", "youth"), np.where(X[:, 0] > 0, "high", "low")
    steps = (CountVectorizer(), "note"), (OneHotEncoder(), ["dose"]), ("passthrough", list(table))
    model = make_pipeline(make_column_transformer(*steps), LogisticRegression())
    found = stability(model, table.assign(note=notes, dose=doses), Y, n_resamples=2).to_dict()
    assert found["importance"]["countvectorizer__age"] > found["importance"]["age"]
    assert found["importance"]["dose"] > found["importance"]["dose_high"]
    gappy = np.where(np.arange(120)[:, None] + np.arange(30) == 0, np.nan, X)
    model = make_pipeline(SimpleImputer(add_indicator=True), LogisticRegression())
    assert sorted(stability(model, gappy, Y, n_resamples=4).selected) == [0, 20]


def test_containers_and_jobs_change_nothing():
    expected = stability(Ridge(), X, SIGNAL, n_resamples=4)
    assert sorted(expected.selected) == [0, 20]
    for rows in pl.from_pandas(TABLE), X.tolist():
        found = stability(Ridge(), rows, SIGNAL.tolist(), n_resamples=4)
        np.testing.assert_allclose(found.ranges, expected.ranges)


def test_precomputed_kernels_get_ranges_for_their_views():
    stack = X[:, None, [0, 5]] * X[:, [0, 5]]
    model = MultiKernelSVC([("true", "precomputed", [0]), ("noise", "precomputed", [1])])
    found = stability(model, stack, Y, n_resamples=4)
    assert found.selected == [] and found.to_dict("view")["low"]["true"] > 0.8
    assert "view true" in repr(found)
    with pytest.raises(ValueError, match="no importances by feature"):
        StabilityDisplay(found).plot()


def test_the_result_prints_pickles_and_makes_tables(result):
    assert set(result.selected) == TRUE and "at most 1, if" in " ".join(repr(result).split())
    assert "$a$ &lt;b&gt;" in result._repr_html_()
    table, views = (pd.DataFrame(result.to_dict(by)) for by in ("feature", "view"))
    assert table.index[table["selected"]].tolist() == result.selected
    assert views.index[-1] == "noise" and views["high"].iloc[-1] < views["low"].iloc[0]
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_it_feeds_a_small_model(result):
    selector = SelectKBest(partial(stability, LogisticRegression(), n_resamples=4), k=2)
    assert set(selector.fit(TABLE, Y).get_feature_names_out()) == TRUE
    keep = make_column_transformer(("passthrough", result.selected))
    assert make_pipeline(keep, LogisticRegression()).fit(TABLE, Y).score(TABLE, Y) > 0.95


def first_two(rows):
    return rows[:, :2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_resamples": 5}, "must be even"),
        ({"max_false": 0}, "max_false"),
        ({"max_false": 0.01}, "Raise it to 0.0333"),
        ({"y": Y[:50]}, "an item for each of the 120 rows"),
        ({"groups": np.arange(120) % 3}, "4 or more"),
        ({"y": np.arange(120) == 0}, "half of the rows"),
        ({"estimator": "svc"}, "needs a scikit-learn estimator"),
        ({"estimator": KNeighborsClassifier()}, "names no columns"),
        ({"estimator": make_pipeline(FrozenEstimator(PCA().fit(X)), Marginal())}, "frozen PCA"),
        ({"estimator": make_pipeline(FunctionTransformer(first_two), Marginal())}, "traced"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        stability(**{"estimator": LogisticRegression(), "X": X, "y": Y} | changes)


def test_the_stability_display(result, tmp_path):
    display = StabilityDisplay(result).plot(max_rows=5)
    assert row_labels(display)[:2] == result.selected and NAMES[0] in drawn_text(display, tmp_path)
    assert [bar.get_width() for bar in display.bars_] == sorted(result.frequencies)[:-6:-1]
    assert_readable(display)
    assert row_labels(display.plot(plt.subplots()[1], by="view"))[-1] == "noise"


@pytest.mark.parametrize(
    "y", [None, Y, SIGNAL, OUTCOMES, np.arange(120) % 15, pd.date_range("2020", periods=120)]
)
def test_the_map_of_a_linear_kernel_is_the_principal_components(y, tmp_path):
    views = [("one", "linear", NAMES[:5]), ("two", "rbf", NAMES[20:])]
    model = MultiKernelSVC(views, p=2, bound=None).fit(TABLE, Y)
    display = SampleMapDisplay.from_estimator(model, TABLE, y, view="one", highlight=["P7"])
    analysis = PCA(2).fit(X[:, :5])
    for ours, expected in zip(display.coordinates.T, analysis.transform(X[:, :5]).T, strict=True):
        assert abs(np.corrcoef(ours, expected)[0, 1]) == pytest.approx(1)
    np.testing.assert_allclose(display.shares, analysis.explained_variance_ratio_)
    assert sum(len(dots.get_offsets()) for dots in display.points_) == 120
    assert display.names == {7: "P7"} and ("$ill$" in drawn_text(display, tmp_path)) == (y is Y)


def test_a_views_map_leaves_out_the_rows_that_lack_it_and_takes_a_colour_for_each_class():
    table = TABLE.copy()
    table.iloc[:30, :10] = np.nan
    model = MultiKernelSVC(VIEWS, missing="predict_view", bound=None).fit(table, Y)
    display = SampleMapDisplay.from_estimator(model, table, Y, view="first", color=["r", "g"])
    assert np.isnan(display.coordinates[:, 0]).tolist() == [True] * 30 + [False] * 90
    assert tuple(display.points_[1].get_facecolor()[0]) == to_rgba("g", 0.8)
    with pytest.raises(ValueError, match="Pass cmap"):
        SampleMapDisplay.from_estimator(model, table, SIGNAL, color="r")


def test_maps_of_precomputed_kernels_and_what_is_refused():
    model = MultiKernelSVC("precomputed").fit(X @ X.T, Y)
    shares = SampleMapDisplay.from_estimator(model, X @ X.T, Y).shares
    np.testing.assert_allclose(shares, PCA(2).fit(X).explained_variance_ratio_)
    for rows, options, message in [
        (X[:9] @ X.T, {}, "between the training rows"),
        (X[::-1] @ X.T, {}, "between the training rows"),
        (X @ X.T, {"view": "rna"}, "view"),
        (X @ X.T, {"y": Y[:5]}, "one value for each"),
        (np.ones((120, 120)), {}, "does not tell these rows apart"),
    ]:
        with pytest.raises(ValueError, match=message):
            SampleMapDisplay.from_estimator(model, rows, **options)


def test_a_row_is_found_by_its_id():
    model = MultiKernelSVC(VIEWS, bound=None).fit(TABLE, Y)
    explain = partial(ContributionDisplay.from_estimator, model)
    expected = explain(TABLE, row=7).contributions
    assert explain(TABLE, row="P7").contributions == expected
    assert explain(TABLE.set_axis(range(119, -1, -1)), row_id=112).contributions == expected
    with pytest.raises(ValueError, match="0 rows have the ID 'P700'"):
        explain(TABLE, row="P700")


@pytest.mark.parametrize("name", [name for name in inspection.__all__ if name.endswith("Display")])
def test_every_display_takes_a_style_and_can_leave_its_prose_out(name, tmp_path):
    rows, model = X[:, [0, 20, 5, 6]], MultiKernelSVC({"a": [0, 2], "b": [1, 3]})
    if name in ("MetricDisplay", "WidthPathDisplay"):
        model = GaussianWidthSVC(C=1.0, family="per_feature", bound=None)
    with_labels = "SampleMapDisplay", "StabilityDisplay", "ViewSignificanceDisplay"
    data = (rows, Y) if name in with_labels else (rows,) * (name == "ContributionDisplay")
    options = {"n_resamples": 2, "max_false": 3} if name == "StabilityDisplay" else {}
    limit = {"max_rows": 3} if name == "KernelWeightsDisplay" else {}
    display = getattr(inspection, name).from_estimator(
        model.fit(rows, Y), *data, **options, **limit
    )
    words = sum(map(len, drawn_text(display, tmp_path) - {None}))
    display.plot(caption=False, color="purple", alpha=0.5, **limit)
    assert sum(map(len, drawn_text(display, tmp_path))) < words
    ax = np.ravel(display.ax_)[0]
    colours = [bar.get_facecolor() for bar in ax.patches]
    colours += [to_rgba(line.get_color(), line.get_alpha()) for line in ax.lines]
    colours += [tuple(colour) for dots in ax.collections for colour in dots.get_facecolor()]
    assert to_rgba("purple", 0.5) in colours
