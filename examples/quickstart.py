"""The papers' estimators with their bounds, and then a raw table with a tight guarantee."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import (
    AutoKernelClassifier,
    BoundScorer,
    CertifiedClassifier,
    FullSampleSplit,
    GaussianWidthSVC,
    MultiKernelSVC,
)

print("Fitting. The first run also compiles the solver, which is then cached.", flush=True)

# The papers' estimators bound their error with no rows held out. That needs the preprocessing to
# be fixed beforehand, so the scaler is fitted on other rows, and frozen.
X, y = load_breast_cancer(return_X_y=True)
X_scale, X, _, y = train_test_split(X, y, train_size=70, random_state=0)
scaler = FrozenEstimator(StandardScaler().fit(X_scale))
print(f"\n{'':31}objective  chaos_complexity_  generalization_bound_")
for svc in MultiKernelSVC(), MultiKernelSVC(solver="qcqp"), GaussianWidthSVC():
    make_pipeline(scaler, svc).fit(X, y)
    figures = f"{svc.objective_:9.1f}{svc.chaos_complexity_:19.2f}{svc.generalization_bound_:23.2f}"
    print(f"{svc!r:31}{figures}")
print('The "qcqp" solver is cvxopt. It reaches the same optimum as the default one.')

# BoundScorer reads each fit's own estimate of its error, so a search needs no folds.
pipeline = make_pipeline(StandardScaler(), MultiKernelSVC())
grid = {"multikernelsvc__C": [0.1, 1, 10]}
search = GridSearchCV(pipeline, grid, scoring=BoundScorer(), cv=FullSampleSplit())
certified = CertifiedClassifier(search).fit(X, y)
print(f"\nGridSearchCV with BoundScorer chose {certified.estimator_.best_params_}.")
print(f"Wrapped whole, with rows held out, its bound is {certified.generalization_bound_:.2f}.")

# AutoKernelClassifier takes a raw table. Here a twentieth of its cells are blanked out.
data = load_breast_cancer()
X, y = data.data, data.target_names[data.target]
X[np.random.default_rng(0).random(X.shape) < 0.05] = np.nan
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=100, random_state=0)

# All that is learned is learned inside the wrapper, so the guarantee's conditions are met.
views = {"mean": slice(0, 10), "error": slice(10, 20), "worst": slice(20, 30)}
model = CertifiedClassifier(AutoKernelClassifier(views)).fit(X_train, y_train)

print("\nProbability that a new tumour is malignant:")
for probability, truth in zip(model.predict_proba(X_test[:3])[:, 1], y_test, strict=False):
    print(f"  {probability:.3f}  (it is {truth})")

print("\nImportance of each source, and of the top columns:")
for view, share in model.view_importances_.items():
    print(f"  {share:4.0%}  all the {view} values")
importances = model.feature_importances_
for column in np.argsort(-importances)[:3]:
    print(f"  {importances[column]:4.0%}  {data.feature_names[column]}")

print(f"\n{model.bounds_}")
print(f"\nError on {len(y_test)} other rows: {1 - model.score(X_test, y_test):.3f}")
print(f"Duality gap, which certifies the optimum: {model.estimator_.dual_gap_:.1e}")
