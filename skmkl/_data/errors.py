"""Errors that name columns."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def abridged(labels: Sequence) -> str:
    """The first few labels, and how many follow."""
    return f"{list(labels[:8])}" + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")


class ColumnError(ValueError):
    """Some columns cannot be read. `context` says who was reading them."""

    def __init__(self, labels: Sequence, problem: str, context: str = "") -> None:
        super().__init__(labels, problem, context)
        self.labels, self.problem, self.context = list(labels), problem, context

    def __str__(self) -> str:
        return f"{self.context}Columns {abridged(self.labels)} {self.problem}"


class MissingValueError(ColumnError):
    """Some columns have gaps."""


def not_numeric(labels: Sequence) -> ColumnError:
    return ColumnError(
        labels,
        'are not numeric. The "auto" kernel encodes categorical and string columns, and "table" '
        "also dates and durations, even as text. Convert any others to numbers, or leave them out.",
    )


def missing_numbers(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels, 'contain NaN, or a gap such as "?". Impute them, for example with SimpleImputer.'
    )


def missing_levels(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels,
        'contain NaN or None among their levels. Fill the gaps with a level, such as "unknown".',
    )


@contextmanager
def advice_on_gaps(missing: str | None) -> Iterator[None]:
    """Add the remedies that the estimator has. None stands for one with no such parameter."""
    try:
        yield
    except MissingValueError as error:
        advice = ' Or use the kernel "table", which takes gaps as they come.'
        if missing is None:
            advice = ' The AutoKernel estimators take gaps as they come, by their "table" kernel.'
        elif missing == "error":
            advice += (
                ' Where rows lack a whole view, pass missing="predict_view" or '
                'missing="ignore_view".'
            )
        else:
            advice += " These rows have the rest of the view, so it does not count as absent."
        raise MissingValueError(error.labels, error.problem + advice, error.context) from None
