"""The base class of the reports, which print as plain text and show in a notebook as HTML.

A report says what to show by returning a `Page`: a headline, a table and some lists of remarks.
This module lays the page out. Every string is shown as it was typed, and is never read as markup.
`ViewTests` adds what the reports of a test for each view share: the correction for their number.
"""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np
from scipy.stats import false_discovery_control

from .arrays import Array

_LINE_WIDTH = 96
# A report's table has at most this many views.
MAX_VIEWS_SHOWN = 20


class Report:
    """A result that prints as a table. A subclass that is a dataclass must set ``repr=False``."""

    def _page(self) -> "Page":
        """Return what the report shows."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


@dataclass(frozen=True)
class Page:
    """The contents of a report.

    `rows` have one cell for each title in `header`. `remarks` maps each heading to the sentences
    that are listed under it. Empty sentences are left out, and so is a heading that has no other.
    """

    headline: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Mapping[str, Sequence[str | None]]
    header_in_text: bool = True  # Plain text omits the header if the rows explain themselves.

    def text(self) -> str:
        """Lay the page out as plain text, with aligned columns and wrapped remarks."""
        table = [self.header, *self.rows] if self.header_in_text else self.rows
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [self.headline]
        lines += [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in table]
        bullet = textwrap.TextWrapper(_LINE_WIDTH, initial_indent="  - ", subsequent_indent="    ")
        for heading, remarks in self.remarks.items():
            if any(remarks):
                lines += [f"{heading}:", *(bullet.fill(remark) for remark in remarks if remark)]
        return "\n".join(lines)

    def html(self) -> str:
        """Lay the page out as HTML, with every string escaped."""
        body = "".join(_html_row(row, "td") for row in self.rows)
        html = f"<p><b>{escape(self.headline)}</b></p>"
        html += f"<table><thead>{_html_row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        for heading, remarks in self.remarks.items():
            if items := "".join(f"<li>{escape(remark)}</li>" for remark in remarks if remark):
                html += f"<p>{escape(heading)}:</p><ul>{items}</ul>"
        # These classes keep a notebook from reading the text between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _html_row(cells: Sequence[str], tag: str) -> str:
    """Return one row of an HTML table, with each string escaped. `tag` is "th" or "td"."""
    style = "text-align: left; padding: 2px 10px"
    return "<tr>" + "".join(f'<{tag} style="{style}">{escape(c)}</{tag}>' for c in cells) + "</tr>"


def count_of(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 view" or "1,200 views"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _holm(p_values: Array) -> Array:
    """Adjust p-values for multiple testing by Holm's step-down method, which scipy lacks.

    Of m values, the smallest is multiplied by m, the next by m - 1, and so on. Each is then raised
    to the running maximum, and capped at 1.
    """
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


# Each value of `correction` has a function that adjusts p-values, and a name for reports.
CORRECTIONS = {
    "holm": (_holm, "Holm's method"),
    "fdr": (false_discovery_control, "Benjamini and Hochberg's false discovery rate"),
}


class ViewTests(Report):
    """A report of a test for each view, whose p-values are corrected for the number of views."""

    alpha: float  # A view is significant if its adjusted p-value is at most this.
    correction: str  # This is a key of `CORRECTIONS`.
    notes: tuple[str, ...]  # These sentences are listed under the table.

    def _adjusted(self, p_values: Mapping[str, float]) -> dict[str, float]:
        """Adjust the views' p-values, keyed by name, for multiple testing, as `correction` says."""
        adjusted = CORRECTIONS[self.correction][0](np.array([*p_values.values()]))
        return dict(zip(p_values, np.atleast_1d(adjusted).tolist(), strict=True))

    def _significant(self, p_values: Mapping[str, float]) -> list[str]:
        """List the views whose p-values, adjusted for multiple testing, are at most `alpha`."""
        return [name for name, p in self._adjusted(p_values).items() if p <= self.alpha]

    def _starred(self, adjusted_p: float, text: str) -> str:
        """Return an entry of the report's table, with a star if its view is significant."""
        return f"{text} *" if adjusted_p <= self.alpha else text

    def _table_notes(self, n_views: int) -> list[str]:
        """Return the notes to print under a table of `n_views` views.

        They are the meaning of the stars, the report's own `notes`, and a remark if the table has
        been cut short.
        """
        method = CORRECTIONS[self.correction][1]
        stars = f"The p-values are adjusted by {method}; * marks those at most {self.alpha:g}."
        cut = f"Only the {MAX_VIEWS_SHOWN} leading views are shown. to_dict() has them all."
        return [stars, *self.notes, cut if n_views > MAX_VIEWS_SHOWN else ""]
