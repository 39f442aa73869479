"""Learn a kernel on the breast cancer data, and check the optimum with a second solver."""

import textwrap

from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skmkl import MultiKernelSVC

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

# Ten measurements of cell nuclei, each given as a mean, a standard error and a worst value.
views = [
    ("mean", "auto", slice(0, 10)),
    ("error", "auto", slice(10, 20)),
    ("worst", "auto", slice(20, 30)),
]
print("Fitting. The first run also compiles the solver, which is then cached.", flush=True)
pipeline = make_pipeline(StandardScaler(), MultiKernelSVC(views, solver="newton"))
model = pipeline.fit(X_train, y_train)[-1]

print(f"\nKernel weights on {len(y_train)} rows (six Gaussians a view, from wide to narrow):")
for view, importance in model.view_importances_.items():
    weights = " ".join(f"{w:.3f}" for w in model.kernel_weights_[model.kernel_views_ == view])
    print(f"  {view:<6} {weights}   importance {importance:.0%}")

print(f"\nDuality gap       {model.dual_gap_:.1e} (tol {model.tol:.0e}, {model.n_iter_} steps)")
print(f"Test accuracy     {pipeline.score(X_test, y_test):.3f} on {len(y_test)} rows")
print(f"Chaos complexity  {model.chaos_complexity_:.3f} (an estimate)")
print(f"Error bound       {model.generalization_bound_:.3f}, with probability {1 - model.delta:g}")
print("The bound's conditions:")
scaler = "The scaler here was fitted on the same rows, which the proof does not cover."
for condition in (*model.bounds_.assumptions, scaler):
    print(textwrap.fill(condition, 88, initial_indent="  - ", subsequent_indent="    "))

print("\nThe objective on 100 of the rows, by two solvers:")
X_small, y_small = pipeline[0].transform(X_train[:100]), y_train[:100]
objectives = []
for solver in ("newton", "qcqp"):
    small = MultiKernelSVC(views, solver=solver, tol=1e-5, bound=None).fit(X_small, y_small)
    objectives.append(small.objective_)
    print(f"  {solver:<6} {small.objective_:.4f}")
print(f"  relative difference {max(objectives) / min(objectives) - 1:.0e}")
