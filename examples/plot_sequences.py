"""
Finding a motif in sequences
============================

Half of these random DNA sequences hold the word ``GATTACA``, at any position, with one letter
redrawn. A spectrum kernel counts the words of one length, and the fit chooses among the lengths.
X is a plain list of strings.

Most of the importance goes to words of middle length. Shorter ones are common by chance, and the
redrawn letter breaks longer ones.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl import MultiKernelSVC
from skmkl.inspection import ImportanceDisplay
from skmkl.kernels import Spectrum

rng = np.random.default_rng(0)


def sequence(has_motif):
    letters = rng.choice(list("ACGT"), 40)
    if has_motif:
        start = rng.integers(len(letters) - 6)
        letters[start : start + 7] = list("GATTACA")
        letters[start + rng.integers(7)] = rng.choice(list("ACGT"))
    return "".join(letters)


y = rng.integers(2, size=1_200)
X = [sequence(label) for label in y]

model = MultiKernelSVC([(f"length {k}", Spectrum(k)) for k in range(1, 10)]).fit(X[:600], y[:600])
display = ImportanceDisplay.from_estimator(model)
display.ax_.set_title(f"Test accuracy {model.score(X[600:], y[600:]):.0%}", loc="left")
plt.show()
