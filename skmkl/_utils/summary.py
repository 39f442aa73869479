"""A report's headline, table and remarks, as plain text and as HTML."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_WIDTH = 96


@dataclass(frozen=True)
class Summary:
    """Every string is shown as typed. `remarks` are titles with their lines; empty ones vanish."""

    headline: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[tuple[str, Sequence[str]]] = ()

    def text(self, with_header: bool = True) -> str:
        table = [self.header, *self.rows] if with_header and self.rows else self.rows
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [self.headline]
        for row in table:
            cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            lines.append(("  " + "  ".join(cells)).rstrip())
        for title, remarks in self.remarks:
            if remarks:
                lines.append(f"{title}:")
            for remark in remarks:
                lines.append(
                    textwrap.fill(remark, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
                )
        return "\n".join(lines)

    def html(self) -> str:
        body = "".join(_html_row(row, "td") for row in self.rows)
        table = f"<table><thead>{_html_row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        parts = [f"<p><b>{escape(self.headline)}</b></p>", table if self.rows else ""]
        for title, remarks in self.remarks:
            if remarks:
                items = "".join(f"<li>{escape(remark)}</li>" for remark in remarks)
                parts.append(f"<p>{escape(title)}:</p><ul>{items}</ul>")
        # The classes keep a notebook from reading text between dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _html_row(cells: Sequence[str], tag: str) -> str:
    style = "text-align: left; padding: 2px 10px"
    return "<tr>" + "".join(f'<{tag} style="{style}">{escape(c)}</{tag}>' for c in cells) + "</tr>"
