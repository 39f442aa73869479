"""The families of bounds. The report, the `bound` parameter, the scorer and the plot read this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._fit.result import Fit
from ..bounds._fit_report import FamilyLabel
from . import chaos, corollary_4, learned_prior, support
from .evidence import BinaryFit, CountedRows


@dataclass(frozen=True)
class BinaryFamily:
    """Bounds on each binary problem, which the report adds up.

    `variants` gives objects whose `terms(ln(1 / delta))` add up to a bound; the least is used.
    They must have paid for that choice among themselves. The report shares delta between the
    families, the binary problems and the candidates of a search.
    """

    label: FamilyLabel
    variants: Callable[[BinaryFit], list]
    note: str | None = None


@dataclass(frozen=True)
class JointFamily:
    """One bound on the whole classifier, however many classes it has.

    `bound` is given the fit, its counted rows and the nats that pay for its kernels. Its result has
    `terms`, and an `obstacle` that says why it is 1, if it does not apply.
    """

    label: FamilyLabel
    bound: Callable[[Fit, CountedRows, float], Any]
    note: str | None = None


# PAC-Bayes has the largest share of delta, because it pays fewest nats for other things.
FAMILIES: dict[str, BinaryFamily | JointFamily] = {
    "chaos": BinaryFamily(FamilyLabel("chaos", is_guarantee=True, share=0.25), chaos.variants),
    "pac_bayes": BinaryFamily(
        FamilyLabel("PAC-Bayes", is_guarantee=True, share=0.5), learned_prior.variants
    ),
    "support": JointFamily(
        FamilyLabel("support", is_guarantee=True, share=0.25, is_joint=True), support.support_bound
    ),
    "corollary_4": BinaryFamily(
        FamilyLabel("Corollary 4", is_guarantee=False),
        corollary_4.variants,
        note="Corollary 4 is the paper's bound as printed: it assumes no intercept, and a margin "
        "and kernel scales fixed beforehand.",
    ),
}
GUARANTEES = tuple(name for name, family in FAMILIES.items() if family.label.is_guarantee)
BINARY = {name: each for name, each in FAMILIES.items() if isinstance(each, BinaryFamily)}
JOINT = {name: each for name, each in FAMILIES.items() if isinstance(each, JointFamily)}
