"""
A study with several sources
============================

Generated patients have four sources of data. Their disease has two causes. Three of forty genes
measure the first, and one of twenty proteins is a noisier reading of the same thing. The second
cause is age, which is in the clinical record. The survey only follows age. The example goes from
the separate tables to the figures for a paper.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from skmkl import AutoKernelClassifier, join_views
from skmkl.inspection import (
    ContributionDisplay,
    SampleMapDisplay,
    StabilityDisplay,
    ViewSignificanceDisplay,
    association_test,
    stability,
    view_significance,
)

rng = np.random.default_rng(0)
n = 340
ids = [f"P{k:03}" for k in range(n)]
pathway, age = rng.normal(size=n), rng.uniform(30, 80, n)
genes = pd.DataFrame(rng.normal(size=(n, 40)), ids).add_prefix("gene ")
genes[["gene 3", "gene 17", "gene 25"]] += 1.5 * pathway[:, None]
proteins = pd.DataFrame(rng.normal(size=(n, 20)), ids).add_prefix("protein ")
proteins["protein 8"] += pathway
clinical = pd.DataFrame({"age": age.round(), "site": rng.choice(["north", "south"], n)}, ids)
survey = pd.DataFrame({"sleep": rng.normal(9 - age / 30)}, ids).sample(frac=0.9, random_state=0)
is_ill = pathway + (age - 55) / 18 + 0.2 * rng.normal(size=n) > 0
diagnosis = pd.Series(np.where(is_ill, "ill", "well"), ids)

# %%
# From four tables to one
# -----------------------
# Each source is a table, indexed by patient. A tenth of the patients did not return the survey. The
# last hundred patients are kept aside, as new ones.

sources = {"genes": genes, "proteins": proteins, "clinical": clinical, "survey": survey}
table, views = join_views(sources)
y = diagnosis.loc[table.index]
cohort, y_cohort, new, y_new = table[:240], y[:240], table[240:], y[240:]

# %%
# Nested cross-validation, beside two baselines
# ---------------------------------------------
# Every model is tuned within each training fold, so the held-out scores are honest. The kernel
# model tunes itself in ``fit``, and takes the table as it is. The baselines need it coded.

model = AutoKernelClassifier(views)
numbers = make_pipeline(SimpleImputer(), StandardScaler())
coding = make_column_transformer(
    (numbers, make_column_selector(dtype_include="number")), remainder=OneHotEncoder()
)
ridge = GridSearchCV(RidgeClassifier(), {"alpha": [1, 10, 100, 1000]}, scoring="roc_auc")
models = {
    "kernels": model,
    "ridge": make_pipeline(coding, ridge),
    "random forest": make_pipeline(coding, RandomForestClassifier(random_state=0)),
}
folds = StratifiedKFold(4, shuffle=True, random_state=0)
for name, one in models.items():
    scores = cross_val_score(one, cohort, y_cohort, cv=folds, scoring="roc_auc")
    print(f"{name:20} AUC {scores.mean():.3f}, from {scores.min():.3f} to {scores.max():.3f}")

# %%
# Which sources matter?
# ---------------------
# The old sleep less, so the survey goes with the disease. Given age and site, it does not.

association_test(cohort, y_cohort, views, covariates=["age", "site"])

# %%
# Refits on held-out folds show which sources predict alone, and which add to the others. The
# proteins only repeat what the genes say.

ViewSignificanceDisplay(view_significance(model, cohort, y_cohort, cv=2)).plot()
plt.show()

# %%
# Which markers would come out again?
# -----------------------------------
# Ten fits keep this example quick. For a paper, leave ``n_resamples`` at 40.

stable = stability(model, cohort, y_cohort, n_resamples=10)
StabilityDisplay(stable).plot(max_rows=10)
plt.show()
stable

# %%
# The figures for the paper
# -------------------------
# The map shows the new patients as the learned kernel sees them. Beside it are the columns' parts
# of one patient's score.

model.fit(cohort, y_cohort)
_, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
SampleMapDisplay.from_estimator(model, new, y_new, highlight=["P250"], ax=left, caption=False)
ContributionDisplay.from_estimator(
    model, new, row_id="P250", by="feature", max_rows=5, ax=right, caption=False
)
plt.show()
