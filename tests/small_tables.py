"""Small tables, and a classifier without bounds to fit on them."""

import numpy as np
import pandas as pd
from helpers import blobs

from skmkl import MultiKernelSVC

X, y = blobs(40)
X3, y3 = blobs(45, n_classes=3)
TABLE = pd.DataFrame(X, columns=list("abcde"))
COLOURS = np.array(["red", "green", "blue"])[np.arange(40) % 3]
WORDS = [
    "".join(np.random.default_rng(i).choice(list("ACGT"), 8 + i % 5)) + ("TTT" if label else "GAG")
    for i, label in enumerate(y)
]


def svc(kernels="auto", **parameters):
    return MultiKernelSVC(kernels, **{"bound": None, **parameters})


def decisions(model, rows, labels=y):
    return model.fit(rows, labels).decision_function(rows)


def shared_letters(A, B):
    assert type(A) is type(B) is list
    return [[len(set(a) & set(b)) for b in B] for a in A]
