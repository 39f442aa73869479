"""BoundDisplay."""

import numpy as np
import pytest
from plots import assert_readable, drawn_text, row_labels, texts, widths
from pytest import approx
from scipy.stats import beta
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, make_moons
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import CertifiedClassifier, MultiKernelSVC, MultiKernelSVR
from skmkl._unwrap import Found
from skmkl.inspection import BoundDisplay
from skmkl.kernels import PerFeature, Transformed

X, y = make_moons(60, noise=0.25, random_state=0)
NEW = make_moons(200, noise=0.25, random_state=1)


@pytest.fixture(scope="module")
def model():
    return MultiKernelSVC().fit(X, y)


def ends(display):
    """Where each row's stack ends, by the first line of its label."""
    names, found = [label.split("\n")[0] for label in row_labels(display)], {}
    for bar in (bar for bars in display.bars_.values() for bar in bars):
        name = names[round(bar.get_center()[1])]
        found[name] = max(found.get(name, 0), bar.get_x() + bar.get_width())
    return found


def caption(display):
    return " ".join(" ".join(texts(display)).split())


def test_terms_are_stacked_to_their_bounds_and_held_out_rows_lead(model):
    display, report = BoundDisplay.from_estimator(model, *NEW), model.bounds_
    wrong = np.sum(model.predict(NEW[0]) != NEW[1])
    held_out = beta.ppf(0.95, wrong + 1, 200 - wrong)
    expected = {"held-out": held_out, "PAC-Bayes": report.pac_bayes, "chaos": report.chaos}
    assert ends(display) == approx(expected | {"support": report.support})
    labels = row_labels(display)
    assert labels[0].startswith("held-out") and labels[-1].startswith("Corollary 4")
    assert widths(display.estimate_bars_) == approx([report.span, wrong / 200])
    assert all(line in caption(display) for line in ("0.95", *report.assumptions))
    assert display.ax_.get_xlim()[1] < 1.1
    assert_readable(display)


@pytest.mark.parametrize("rows", [slice(None), slice(30)])
def test_training_rows_are_called_so_and_give_no_bound(model, rows):
    display = BoundDisplay.from_estimator(model, X[rows], y[rows])
    assert list(display.estimates) == ["span", "training error"] and "holdout" not in display.terms
    assert "training error" in row_labels(display)


def test_rows_give_no_bound_if_the_model_cannot_tell_whether_it_saw_them(model, monkeypatch):
    monkeypatch.setattr(Found, "was_trained_on", lambda *arguments: None)
    display = BoundDisplay.from_estimator(model, X, y)
    assert "error on the given rows" in display.estimates and "holdout" not in display.terms


def test_each_term_keeps_its_colour():
    first = BoundDisplay({"chaos": {"complexity": 0.1, "confidence": 0.2, "mine": 0.1}}).plot()
    second = BoundDisplay({"holdout": {"mine": 0.1, "confidence": 0.1}}).plot()
    for name, bars in second.bars_.items():
        assert bars[0].get_facecolor() == first.bars_[name][0].get_facecolor()


def test_a_selector_before_the_model_voids_its_figures():
    rows = np.random.default_rng(0).normal(size=(120, 500))
    pipeline = make_pipeline(SelectKBest(k=10), MultiKernelSVC()).fit(rows[:60], y)
    display = BoundDisplay.from_estimator(pipeline, rows[60:], y)
    assert list(ends(display)) == ["held-out"] and ends(display)["held-out"] > 0.45
    assert list(display.estimates) == ["test error"]
    assert "SelectKBest learned from the labels" in caption(display)
    assert_readable(display)
    assert not BoundDisplay.from_estimator(pipeline).bars_


@pytest.mark.parametrize(
    "estimator, caveat",
    [
        (make_pipeline(StandardScaler(), MultiKernelSVC()), "StandardScaler was fitted"),
        (MultiKernelSVC(Transformed(StandardScaler())), "No proof covers this fit"),
        (CalibratedClassifierCV(MultiKernelSVC(), cv=2), "first of the 2 models"),
        (make_pipeline(StandardScaler(), CertifiedClassifier(MultiKernelSVC())), "inside the wrap"),
    ],
)
def test_caveats_are_shown(estimator, caveat):
    display = BoundDisplay.from_estimator(estimator.fit(X, y), X, y)
    assert caption(display).count(caveat) == 1 and "(no guarantee)" in row_labels(display)[0]
    assert "training error" in display.estimates
    assert_readable(display)


def test_an_estimate_from_folds_is_not_called_the_span():
    rows = np.random.default_rng(0).normal(size=(60, 100))
    fitted = MultiKernelSVC(PerFeature("linear")).fit(rows, y)
    assert BoundDisplay.from_estimator(fitted).estimates == {"error on folds": fitted.bounds_.span}


def test_a_certified_classifier(tmp_path):
    labels = np.array(["$a$", "b"])
    certified = CertifiedClassifier(LogisticRegression()).fit(NEW[0], labels[NEW[1]])
    display = BoundDisplay.from_estimator(certified, X, labels[y])
    expected = {f"class {label}": 1 - limit for label, limit in certified.bounds_.recall.items()}
    assert ends(display) == approx({"held-out": certified.generalization_bound_} | expected)
    assert list(display.estimates) == ["error on the given rows"]
    assert "class $a$" in drawn_text(display, tmp_path)
    assert_readable(display)


def test_a_huge_bound_does_not_flatten_the_others():
    terms = {"chaos": {"loss": 0.1, "size": 0.2}, "corollary_4": {"loss": 0.1, "size": 250.0}}
    display = BoundDisplay(terms, estimates={"span": 0.05}).plot()
    assert 0.3 < display.ax_.get_xlim()[1] < 0.4
    assert {"0.300", "250", "0.050"} <= set(texts(display))
    assert_readable(display)


def test_bounds_that_do_not_apply():
    terms = {"chaos": {"none": np.inf}, "corollary_4": {"none": np.nan}}
    display = BoundDisplay(terms, estimates={"span": 0.1}, delta=0.05, reason="Why.").plot()
    assert texts(display)[-1] == "Why."
    assert texts(display).count("not applicable") == 2 and not display.bars_
    assert_readable(display)


def test_bounds_of_several_classes():
    assert_readable(BoundDisplay.from_estimator(MultiKernelSVC().fit(*load_iris(return_X_y=True))))


def test_the_bounds_of_a_search_pay_for_its_candidates():
    search = GridSearchCV(MultiKernelSVC(), {"p": [1.0, 1.5, 2.0]}, cv=2).fit(X, y)
    report = search.best_estimator_.bounds_
    assert BoundDisplay.from_estimator(search).terms == report.at(n_candidates=3).terms
    assert BoundDisplay.from_estimator(search, n_candidates=1).terms == report.terms


@pytest.mark.parametrize("estimator", [MultiKernelSVC(bound=None), MultiKernelSVR()])
def test_models_without_bounds(estimator):
    with pytest.raises(ValueError, match="classifier whose `bound` is not None"):
        BoundDisplay.from_estimator(estimator.fit(X, y))
