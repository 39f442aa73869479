"""The displays, and the report of the bounds as a notebook shows it."""

import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from plots import assert_readable, drawn_text, row_labels, texts, widths
from sklearn.datasets import make_moons
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from skmkl import (
    GaussianWidthSVC,
    MultiKernelOneClassSVM,
    MultiKernelSVC,
    MultiKernelSVCCV,
    MultiKernelSVR,
)
from skmkl.inspection import BoundDisplay, KernelWeightsDisplay, WidthPathDisplay

DISPLAYS = [KernelWeightsDisplay, BoundDisplay, WidthPathDisplay]
X, y = make_moons(60, noise=0.25, random_state=0)


@pytest.fixture(scope="module")
def model():
    return GaussianWidthSVC(C=1.0).fit(X, y)


@pytest.mark.parametrize("Display", DISPLAYS)
def test_display_conventions(Display, model):
    display = Display.from_estimator(model)
    assert display.figure_ is display.ax_.figure
    assert_readable(display)
    figure, (left, right) = plt.subplots(1, 2)
    assert display.plot(left) is display
    assert display.ax_ is left and display.figure_ is figure
    assert Display.from_estimator(model, ax=right).ax_ is right


@pytest.mark.parametrize("Display", DISPLAYS)
def test_nested_pipelines_and_searches(Display):
    inner = make_pipeline(StandardScaler(), make_pipeline(GaussianWidthSVC(C=1.0)))
    search = GridSearchCV(inner, {"pipeline__gaussianwidthsvc__C": [1.0]}, cv=2)
    assert_readable(Display.from_estimator(make_pipeline(StandardScaler(), search).fit(X, y)))


@pytest.mark.parametrize("Display", DISPLAYS)
def test_unfitted_and_unsuitable_estimators(Display):
    search = GridSearchCV(MultiKernelSVC(), {"C": [1.0]}, cv=2, refit=False)
    for unfitted in [GaussianWidthSVC(), make_pipeline(GaussianWidthSVC()), search]:
        with pytest.raises(NotFittedError):
            Display.from_estimator(unfitted)
    with pytest.raises(ValueError, match=f"This SVC has no .*{Display.__name__} needs"):
        Display.from_estimator(SVC().fit(X, y))
    with pytest.raises(ValueError, match="refit=True"):
        Display.from_estimator(search.fit(X, y))
    assert not plt.get_fignums()


def test_matplotlib_is_not_imported_with_the_package():
    code = "import sys, skmkl; skmkl.inspection.BoundDisplay; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("Display", DISPLAYS)
def test_missing_matplotlib_names_the_extra(Display, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        Display.from_estimator(model)


@pytest.mark.parametrize(
    "estimator",
    [
        MultiKernelSVC([("a", "auto", [0]), ("b", "linear", [1])]),
        MultiKernelSVC(["linear", "rbf", "poly"], positive=False),
        MultiKernelSVCCV(Cs=[1.0], ps=[2.0], cv=2),
        MultiKernelSVR(),
        MultiKernelOneClassSVM(),
        GaussianWidthSVC(C=1.0, family="mixture"),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_weights_of_every_estimator(estimator):
    display = KernelWeightsDisplay.from_estimator(estimator.fit(X, y), max_rows=None)
    assert row_labels(display) == list(estimator.kernel_names_)
    assert_allclose(widths(display.bars_), estimator.kernel_weights_)
    display.plot(by="view")
    assert_allclose(widths(display.bars_), list(estimator.view_weights_.values()))
    assert_allclose(widths(display.importance_bars_), list(estimator.view_importances_.values()))


@pytest.mark.parametrize("by", ["kernel", "view"])
@pytest.mark.parametrize(
    "n_kernels, n_views", [(3, 1), (3, 3), (800, 1), (800, 3), (800, 61), (800, 800)]
)
def test_weights_are_readable_at_any_size(n_kernels, n_views, by):
    weights = np.random.default_rng(0).normal(0.5, size=n_kernels)
    views = [f"view {m % n_views}" for m in range(n_kernels)]
    names = [f"{view}[{m}]" for m, view in enumerate(views)]
    importances = dict.fromkeys(views, 1 / n_views)
    display = KernelWeightsDisplay(weights, names, views=views, importances=importances)
    assert_readable(display.plot(by=by))
    count = n_kernels if by == "kernel" else n_views
    assert len(display.bars_) == min(count, 24)
    assert (f"Not shown: {count - 24} {by}s" in display.ax_.get_xlabel()) == (count > 24)


def test_the_largest_weights_are_kept_and_grouped():
    display = KernelWeightsDisplay([0.2, -0.4, 0.1, 0.3], list("abcd"), views=list("uvvu"))
    display.plot(max_rows=3)
    assert row_labels(display) == ["a", "d", "b"]
    assert_allclose(widths(display.bars_), [0.2, 0.3, -0.4])
    assert display.ax_.get_xlim()[0] < -0.4
    assert "1 kernel, with 10.0%" in display.ax_.get_xlabel()
    assert display.plot(by="view").importance_bars_ is None


@pytest.mark.parametrize("by", ["kernel", "view"])
def test_weights_that_are_all_zero(by):
    display = KernelWeightsDisplay([0, 0], ["a", "b"]).plot(by=by, max_rows=1)
    assert "no weight" in display.ax_.get_xlabel()


@pytest.mark.parametrize("by", ["kernel", "view"])
def test_names_appear_as_typed(by, tmp_path):
    names = ["a<b", "R&D", r"$\oops$", "$5 to $9", "_hidden"]
    fitted = MultiKernelSVC([(name, "auto") for name in names], bound=None).fit(X, y)
    display = KernelWeightsDisplay.from_estimator(fitted, by=by, max_rows=None)
    drawn = drawn_text(display, tmp_path)
    assert drawn >= {*names, *(fitted.kernel_names_ if by == "kernel" else [])}


@pytest.mark.parametrize(
    "draw, message",
    [
        (KernelWeightsDisplay([1, 2], ["a"]).plot, "one item for each kernel"),
        (KernelWeightsDisplay([], []).plot, "at least one"),
        (lambda: KernelWeightsDisplay([1], ["a"]).plot(by="row"), "by must be"),
        (lambda: KernelWeightsDisplay([1], ["a"]).plot(max_rows=0), "max_rows must be"),
        (BoundDisplay({}).plot, "nothing to plot"),
        (lambda: BoundDisplay.from_estimator(MultiKernelSVC(), X), "both X and y"),
        (WidthPathDisplay([1, 2], [1]).plot, "one of values for each"),
        (WidthPathDisplay([0], [1]).plot, "positive"),
    ],
)
def test_bad_input(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()


def test_each_kernels_label_is_beside_its_bar():
    fitted = MultiKernelSVC({"a": [0]}, bound=None).fit(X, y)
    details = [label.removeprefix("a: ") for label in fitted.kernel_labels_]
    assert texts(KernelWeightsDisplay.from_estimator(fitted)) == details


def test_width_path(model):
    display = WidthPathDisplay.from_estimator(model, color="red")
    assert_allclose(display.line_.get_data(), model.width_path_)
    assert_allclose(display.chosen_line_.get_xdata(), model.gamma_)
    assert display.ax_.get_xscale() == "log" and display.line_.get_color() == "red"
    low, high = display.ax_.get_xlim()
    assert low < model.gamma_range_[0] and model.gamma_range_[1] < high


def test_width_path_from_plain_data():
    display = WidthPathDisplay([4, 1, 2, 8], [0.3, 0.1, 0.2, np.inf]).plot()
    assert_allclose(display.line_.get_ydata(), [0.1, 0.2, 0.3, np.inf])
    assert display.chosen_line_ is None
    assert_readable(display)


def test_the_report_is_a_well_formed_table(model):
    note = "<b>R&D</b> costs $5 to $9"
    page = ElementTree.fromstring(replace(model.bounds_, notes=(note,))._repr_html_())
    (table,) = page.iter("table")
    rows = [[cell.text for cell in row] for row in table.iter("tr")]
    assert len({len(row) for row in rows}) == 1
    values = {row[0]: row[1] for row in rows[1:]}
    assert float(values["PAC-Bayes"]) == pytest.approx(model.bounds_.pac_bayes, abs=1e-3)
    assert {note, *model.bounds_.assumptions} <= {item.text for item in page.iter("li")}
