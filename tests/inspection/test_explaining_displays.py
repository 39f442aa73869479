"""The displays of importances, contributions, metrics and significance."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from plots import assert_readable, drawn_text, row_labels, widths
from pytest import approx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from skmkl import (
    CertifiedClassifier,
    GaussianWidthSVC,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVR,
)
from skmkl.inspection import (
    ContributionDisplay,
    ImportanceDisplay,
    KernelWeightsDisplay,
    MetricDisplay,
    ViewSignificanceDisplay,
)

X = np.random.default_rng(0).normal(size=(90, 3))
TARGET = 2 * X[:, 2] + X[:, 0]
y, y3 = np.where(TARGET > 0, "$5 to $9", "low"), np.digitize(TARGET, [-1, 1])
TABLE = pd.DataFrame(X, columns=["a", "b", "c"])
VIEWS = {"weak": [0], "noise": [1], r"$\strong$": [2]}
ORDER = [r"$\strong$", "weak", "noise"]


def machine(**parameters):
    return MultiKernelSVC(VIEWS, bound=None, **parameters)


@pytest.fixture(scope="module")
def model():
    return machine().fit(X, y)


def test_importances_are_sorted_and_named(model, tmp_path):
    display = ImportanceDisplay.from_estimator(model)
    assert row_labels(display) == ORDER and set(ORDER) <= drawn_text(display, tmp_path)
    assert widths(display.bars_) == approx([model.view_importances_[name] for name in ORDER])
    assert_readable(display)
    display = ImportanceDisplay.from_estimator(model, by="feature")
    assert row_labels(display) == ["x2", "x0", "x1"]
    display = ImportanceDisplay.from_estimator(model, label="$5 to $9")
    assert display.importances == model.class_view_importances_["$5 to $9"]
    assert any(text.endswith("class $5 to $9") for text in drawn_text(display, tmp_path))
    assert pickle.loads(pickle.dumps(display)).importances == display.importances


def test_columns_keep_their_names_through_a_pipeline():
    steps = [StandardScaler(), SelectKBest(k=2), MultiKernelSVC(bound=None)]
    display = ImportanceDisplay.from_estimator(make_pipeline(*steps).fit(TABLE, y))
    assert display.importances == dict(zip("ac", steps[2].feature_importances_, strict=True))
    nameless = make_pipeline(*steps[:2], FunctionTransformer(np.fliplr), steps[2]).fit(TABLE, y)
    assert list(ImportanceDisplay.from_estimator(nameless).importances) == ["x0", "x1"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: make_pipeline(StandardScaler(), inner),
        lambda inner: GridSearchCV(inner, {"C": [1.0]}, cv=2),
        lambda inner: CalibratedClassifierCV(inner, cv=2),
        lambda inner: CalibratedClassifierCV(FrozenEstimator(inner.fit(X, y)), cv=2),
        lambda inner: CertifiedClassifier(make_pipeline(StandardScaler(), inner)),
    ],
)
def test_displays_look_through_wrappers(wrap):
    estimator, row = wrap(machine()).fit(X, y), X[:, 2].argmax()
    assert row_labels(ImportanceDisplay.from_estimator(estimator)) == ORDER
    display = ContributionDisplay.from_estimator(estimator, X, row=row)
    assert row_labels(display)[0] == ORDER[0] and widths(display.bars_)[0] > 0
    assert len(KernelWeightsDisplay.from_estimator(estimator).bars_) == 18


@pytest.mark.parametrize("Display", [ImportanceDisplay, ContributionDisplay, MetricDisplay])
def test_the_top_few_of_hundreds(Display):
    values = np.random.default_rng(0).dirichlet(np.ones(300))
    names = [f"A_GENE_SET_WITH_{'A_VERY_LONG_' * 6}NAME_{k}" for k in range(300)]
    display = Display(dict(zip(names, values, strict=True))).plot(max_rows=10)
    assert widths(display.bars_)[:10] == approx(np.sort(values)[::-1][:10])
    assert row_labels(display)[0].endswith(f"NAME_{values.argmax()}")
    assert "290" in display.ax_.get_xlabel() + row_labels(display)[-1]
    assert_readable(display)


@pytest.mark.parametrize(
    "estimator, target, label, score",
    [
        (machine(), y, "low", lambda m: m.decision_function(X)),
        (machine(), y, "$5 to $9", lambda m: -m.decision_function(X)),
        (machine(multi_class="ovr"), y3, 1, lambda m: m.decision_function(X)[:, 1]),
        (MultiKernelSVR(VIEWS, C=1.0), TARGET, None, lambda m: m.predict(X)),
        (MultiKernelOneClassSVM(VIEWS), None, None, lambda m: m.decision_function(X)),
    ],
)
def test_contributions_add_up_to_the_score(estimator, target, label, score):
    scores = score(estimator.fit(X, target))
    display = ContributionDisplay.from_estimator(estimator, X, row=5, label=label, max_rows=1)
    assert display.baseline == approx(scores.mean())
    assert display.baseline + sum(widths(display.bars_)) == approx(scores[5])
    alone = ContributionDisplay.from_estimator(estimator, X[5:6], label=label)
    assert alone.baseline + sum(widths(alone.bars_)) == approx(scores[5])


def test_the_predicted_class_is_explained_by_default(tmp_path):
    fitted = machine().fit(X, y3)
    for row, label in [(TARGET.argmin(), 0), (TARGET.argmax(), 2)]:
        display = ContributionDisplay.from_estimator(fitted, X, row=row)
        assert display.score_name.endswith(f"class {label}") and widths(display.bars_)[0] > 0
    assert set(ORDER) <= drawn_text(display, tmp_path)
    assert_readable(display)


def test_a_metric_names_columns_and_levels():
    table = TABLE.assign(a=np.where(X[:, 0] > 0, "up", "down"))
    fitted = GaussianWidthSVC(C=1.0, family="per_feature", bound=None).fit(table, y)
    display = MetricDisplay.from_estimator(fitted)
    names = ["b", "c", "a = down", "a = up"]
    assert display.gammas == dict(zip(names, fitted.feature_gammas_, strict=True))
    assert display.line_.get_xdata()[0] == fitted.gamma_
    assert_readable(display)
    fitted.set_params(family="covariance").fit(X, y)
    assert [*MetricDisplay.from_estimator(fitted).gammas.values()] == approx(
        np.diag(fitted.metric_)
    )


def test_significance(tmp_path):
    display = ViewSignificanceDisplay.from_estimator(machine(), X, y, cv=2, max_rows=2)
    result, names = display.result, row_labels(display)
    assert names[0] == ORDER[0] and ORDER[0] in drawn_text(display, tmp_path)
    for points, scores in zip(
        display.points_, [result.score_alone, result.score_added], strict=True
    ):
        assert points.get_offsets()[:, 0].tolist() == [scores[name] for name in names]
    is_filled = (display.points_[1].get_facecolors() < 1).any(axis=1)
    assert is_filled.tolist() == [name in result.significant_added for name in names]
    assert "Not shown: 1 view" in display.ax_[0].get_xlabel()
    assert_readable(display)
    figure, axes = plt.subplots(1, 3)
    assert list(display.plot(axes[:2]).ax_) == list(axes[:2])
    assert display.plot(axes[2]).figure_ is figure and len(figure.axes) == 4
    with pytest.raises(ValueError, match="a pair"):
        display.plot(axes)


@pytest.mark.parametrize(
    "draw, message",
    [
        (lambda m: ImportanceDisplay.from_estimator(m, by="row"), "by must be"),
        (lambda m: ImportanceDisplay.from_estimator(m, label="x"), "not among the model's classes"),
        (lambda m: ImportanceDisplay.from_estimator(m, by="feature", label="low"), 'by="view"'),
        (
            lambda m: ImportanceDisplay.from_estimator(
                MultiKernelSVC("poly").fit(X, y), by="feature"
            ),
            "cannot be split by column",
        ),
        (lambda m: ImportanceDisplay({"a": np.nan}).plot(), "one finite value"),
        (lambda m: ContributionDisplay.from_estimator(m, X, row=90), "row must be"),
        (lambda m: ContributionDisplay.from_estimator(m, X, label="x"), "label must be one of"),
        (lambda m: MetricDisplay.from_estimator(m), "per_feature"),
    ],
)
def test_bad_input(model, draw, message):
    with pytest.raises(ValueError, match=message):
        draw(model)
    assert not plt.get_fignums()
