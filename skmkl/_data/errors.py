"""Errors that name columns."""

from collections.abc import Sequence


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


def missing_numbers(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels,
        'contain NaN. Impute them, use the "table" kernel, which takes gaps, or, where rows lack '
        'a whole view, pass missing="ignore_view".',
    )


def missing_levels(labels: Sequence) -> MissingValueError:
    return MissingValueError(
        labels,
        'contain NaN or None among their levels. Fill the gaps with a level, such as "unknown", '
        'use the "table" kernel, which takes gaps, '
        'or, where rows lack a whole view, pass missing="ignore_view".',
    )
