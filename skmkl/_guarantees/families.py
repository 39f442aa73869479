"""The families of bounds. The report, the `bound` parameter, the scorer and the plot read this."""

from collections.abc import Callable
from dataclasses import dataclass

from ..bounds._fit_report import FamilyLabel
from . import chaos, corollary_4, learned_prior
from .evidence import BinaryFit


@dataclass(frozen=True)
class Family:
    """`variants` gives objects whose `terms(ln(1 / delta))` add up to a bound; the least is used.

    They must have paid for that choice among themselves. The report shares delta between the
    families, the binary problems and the candidates of a search.
    """

    label: FamilyLabel
    variants: Callable[[BinaryFit], list]
    note: str | None = None


FAMILIES = {
    "chaos": Family(FamilyLabel("chaos", is_guarantee=True), chaos.variants),
    "pac_bayes": Family(FamilyLabel("PAC-Bayes", is_guarantee=True), learned_prior.variants),
    "corollary_4": Family(
        FamilyLabel("Corollary 4", is_guarantee=False),
        corollary_4.variants,
        note="Corollary 4 is the paper's bound as printed: it assumes no intercept, and a margin "
        "and kernel scales fixed beforehand.",
    ),
}
GUARANTEES = tuple(name for name, family in FAMILIES.items() if family.label.is_guarantee)
