"""The estimators inside scikit-learn's own."""

import pytest
from helpers import mixed_stack
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import KFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from small_tables import TABLE, X3, X, decisions, svc, y, y3

from skmkl import MultiKernelSVC
from skmkl.kernels import RBF, Linear, Polynomial


def test_summaries_hold_nothing_that_sphinx_would_misread():
    for cls in (Linear, Polynomial):
        assert " . " not in cls.__doc__.splitlines()[0]
    assert "_,)" not in MultiKernelSVC.__doc__


def test_pipeline():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), svc())
    pipeline.set_params(multikernelsvc__kernels=[("v", "rbf", ["a", "c"])])
    pipeline.set_params(multikernelsvc__v__gamma=0.7)
    expected = decisions(svc([RBF(0.7)]), X[:, [0, 2]])
    assert_allclose(decisions(pipeline, 5 * TABLE + 2), expected, atol=5e-3)
    assert "MultiKernelSVC" in pipeline._repr_html_()


def test_calibration_equals_svcs():
    ours, theirs = svc([RBF(0.3)], scaling=None, tol=1e-8), SVC(gamma=0.3, tol=1e-8)
    found, expected = (
        CalibratedClassifierCV(model, ensemble=False, cv=KFold(3)).fit(X, y).predict_proba(X3)
        for model in (ours, theirs)
    )
    assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("kernels", "rows"), [("auto", X3), ("precomputed", mixed_stack(X3))])
def test_one_vs_rest_classifier_equals_separate_weights(kernels, rows):
    model = svc(kernels, multi_class="ovr", share_weights=False, tol=1e-7)
    expected = decisions(model, rows, y3)
    assert_allclose(decisions(OneVsRestClassifier(model), rows, y3), expected, atol=5e-3)
