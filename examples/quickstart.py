"""A raw table goes in. Probabilities, importances and a guarantee come out."""

import numpy as np
from sklearn.datasets import load_breast_cancer, make_moons
from sklearn.model_selection import GridSearchCV, train_test_split

from skmkl import (
    AutoKernelClassifier,
    BoundScorer,
    CertifiedClassifier,
    FullSampleSplit,
    MultiKernelSVC,
)

print("Fitting. The first run also compiles the solver, which is then cached.", flush=True)

# Thirty measurements of cell nuclei in their own units, with a twentieth of them blanked out.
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

# The paper's estimator bounds its error with no rows held out. That needs independent rows and no
# fitted preprocessing, which holds for these generated ones.
X, y = make_moons(600, noise=0.2, random_state=0)
search = GridSearchCV(
    MultiKernelSVC(scaling="variance"),
    {"C": [0.01, 0.1, 1]},
    scoring=BoundScorer(),
    cv=FullSampleSplit(),
).fit(X, y)
best = search.best_estimator_
print(f"\nMultiKernelSVC on two moons, with C={best.C} chosen at one fit for each candidate:")
for label, weight in zip(best.kernel_labels_, best.kernel_weights_, strict=True):
    if weight > 0:
        print(f"  weight {weight:.2f} on {label}")
print(f"  Chaos complexity  {best.chaos_complexity_:.3f} (an estimate)")
print(f"  Error             {best.bounds_.span:.3f} (an estimate)")
print(f"  Error bound       {best.generalization_bound_:.3f}, with probability {1 - best.delta:g}")
