"""The base class of the reports, which print as plain text and show in a notebook as HTML.

A report says what to show by returning a `Page`: a headline, a table and some lists of remarks.
This module lays the page out. Every string is shown as it was typed, and is never read as markup.
"""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

_LINE_WIDTH = 96


class Report(ABC):
    """A result that prints as a table. A subclass that is a dataclass must set ``repr=False``."""

    @abstractmethod
    def _page(self) -> "Page":
        """Return what the report shows."""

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
    header_in_text: bool = True  # False if the rows explain themselves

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
    style = "text-align: left; padding: 2px 10px"
    return "<tr>" + "".join(f'<{tag} style="{style}">{escape(c)}</{tag}>' for c in cells) + "</tr>"


def count_of(count: int, noun: str) -> str:
    """Return the count with its noun, as in "1 view" or "1,200 views"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Summary(Page):
    """A page whose remarks are given as pairs."""

    def __init__(self, headline, header, rows, remarks):  # type: ignore[no-untyped-def]
        super().__init__(headline, header, rows, dict(remarks))

    def text(self, with_header: bool = True) -> str:
        return Page(self.headline, self.header, self.rows, self.remarks, with_header).text()
