r"""
Rates and the error decomposition
=================================

Some of the :ref:`paper's <papers>` results involve the true distribution, so no fit can report
them. Here it is known: :math:`x` is uniform on :math:`[-1, 1]`, and :math:`y` is its sign. The
Bayes rule makes no error and has no hinge loss, so every risk is also an excess risk.

**Definition 8** asks for a function of norm 1 that separates the classes, and is within
:math:`\Delta t` of zero with probability at most :math:`c t^\theta`. A multiple of
:math:`K(1, \cdot) - K(-1, \cdot)`, for a Gaussian :math:`K`, has the sign of :math:`x` and a
non-zero slope at 0. So the separation exponent is :math:`\theta = 1`.
"""

import matplotlib.pyplot as plt
import numpy as np

from skmkl import MultiKernelSVC
from skmkl.bounds import separable_rate, separable_regularization
from skmkl.kernels import GaussianBank

population = np.linspace(-1, 1, 20_000)[:, None]  # a fine grid stands for the distribution

separator = np.exp(-((population - 1) ** 2)) - np.exp(-((population + 1) ** 2))
separator /= np.sqrt(2 - 2 * np.exp(-4))
levels = np.geomspace(0.01, 0.1, 10)
masses = [np.mean(np.abs(separator) < level) for level in levels]
print(f"Estimated separation exponent: {np.polyfit(np.log(levels), np.log(masses), 1)[0]:.2f}")

# %%
# **Example 1** sets :math:`\lambda = n^{-(2 + \theta) / (2 + 3 \theta)}`, and finds that the error
# rate falls at least as fast as :math:`\sqrt{\ln n} \, n^{-\theta / (2 + 3 \theta)}`, up to a
# constant. Its proof has two steps, for the hinge risk :math:`\mathcal E` of the fit
# :math:`f_{\mathbf z}`:
#
# .. math::
#
#    \text{error rate} \;\overset{(4)}{\le}\; \mathcal E(f_{\mathbf z})
#    \;\overset{(5)}{\le}\; \mathcal D(\lambda) + \mathcal S_{\mathbf z, \lambda}.
#
# The regularisation error :math:`\mathcal D(\lambda)` is the least value of
# :math:`\mathcal E(f) + \lambda \|f\|^2`, reached at :math:`f_\lambda`; a fit on an even grid
# approximates both. The sample error :math:`\mathcal S` is how much the sample flatters
# :math:`f_{\mathbf z}`, less how much it flatters :math:`f_\lambda`. The paper's scheme has no
# intercept and no scaling; mixtures of four Gaussians stand for its class of kernels.


def fit(X, regularization):
    model = MultiKernelSVC(
        [GaussianBank([0.25, 1, 4, 16])],
        C=1 / (2 * len(X) * regularization),
        scaling=None,
        fit_intercept=False,
        bound=None,
    )
    return model.fit(X, X[:, 0] > 0)


def margins(model, X):
    return np.sign(X[:, 0]) * model.decision_function(X)


def hinge(values):
    return np.maximum(1 - values, 0).mean()


rng = np.random.default_rng(0)
sizes, grid = [25, 50, 100, 200, 400, 800], np.linspace(-1, 1, 1_000)[:, None]
means = []
for n in sizes:
    regularization = separable_regularization(n, exponent=1)
    ideal = fit(grid, regularization)
    regularization_error = ideal.objective_ / (ideal.C * len(grid))
    ideal_risk = hinge(margins(ideal, population))
    trials = []
    for _ in range(10):
        X = rng.uniform(-1, 1, (n, 1))
        model = fit(X, regularization)
        true_margins = margins(model, population)
        risk = hinge(true_margins)
        sample_error = risk - hinge(margins(model, X)) + hinge(margins(ideal, X)) - ideal_risk
        trials.append([regularization_error + sample_error, risk, np.mean(true_margins <= 0)])
    means.append([regularization_error, *np.mean(trials, axis=0)])
regularization_errors, decompositions, risks, error_rates = np.transpose(means)

# %%
# The curves, each a mean over ten samples, lie in the order of the two inequalities. The
# regularisation error is nearly all of the right side of (5). All of them fall faster than the
# rate, whose unknown constant is set here so that it starts at the top curve.

rate = np.array([separable_rate(n, exponent=1, constant=1.0) for n in sizes])

figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
ax.loglog(sizes, rate * decompositions[0] / rate[0], "k--", label="rate of Example 1")
ax.plot(sizes, decompositions, "o-", label="D + S, the right side of (5)")
ax.plot(sizes, regularization_errors, "x:", color="C3", label="D, the regularisation error")
ax.plot(sizes, risks, "s-", label="hinge risk")
ax.plot(sizes, error_rates, "^-", label="error rate")
ax.set_xticks(sizes, sizes)
ax.set_xticks([], minor=True)
ax.set(xlabel="Training rows", ylabel="Excess risk")
figure.legend(loc="outside right upper", frameon=False)
plt.show()
