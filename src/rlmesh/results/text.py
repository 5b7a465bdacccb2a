"""Results as text: for a terminal, or as Markdown, LaTeX, HTML, CSV or JSON.

Whatever a user or an env has named is escaped, so that it stays text in each form.
"""

from __future__ import annotations

import csv
import html
import io
import json
import re
from collections.abc import Iterable, Sequence

Table = Sequence[Sequence[str]]
"""Rows of cells, of which the first is the heading."""

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {char: "\\" + char for char in "&%$#_{}"} | {"*": "{*}"}

VERDICTS = {True: "success", False: "failure", None: "no verdict"}


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def percent_range(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.1%} to {interval[1]:.1%}"


def aligned(table: Table, *, names: int = 1) -> str:
    """The table in columns. The first `names` are flush left, and the rest flush right."""
    table = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < names else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in table
    )


def markdown_text(text: str) -> str:
    """The text with Markdown's special characters escaped."""
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", printable(text))


def markdown(table: Table) -> str:
    head, *rows = ("| " + " | ".join(map(markdown_text, row)) + " |" for row in table)
    return "\n".join([head, "|---|" + "--:|" * (len(table[0]) - 1), *rows])


def latex(table: Table) -> str:
    """A `tabular` that needs no package, with a rule above its last row."""
    escapes = str.maketrans(_LATEX)
    head, *rows, last = (
        " & ".join(printable(cell).translate(escapes) for cell in row) + r" \\" for row in table
    )
    begin, rule = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\hline"
    return "\n".join([begin, rule, head, rule, *rows, rule, last, rule, r"\end{tabular}"])


def html_table(table: Sequence[Sequence[object]], *, headed: bool = True) -> str:
    def row(number: int, items: Sequence[object]) -> str:
        tag = "th" if headed and not number else "td"
        return "".join(f"<{tag}>{html.escape(str(item))}</{tag}>" for item in items)

    return f"<table>{''.join(f'<tr>{row(*line)}</tr>' for line in enumerate(table))}</table>"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """The rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    csv.writer(text := io.StringIO()).writerows(
        [re.sub(r"^(?=\s*[=+\-@])", "'", cell) if isinstance(cell, str) else cell for cell in row]
        for row in rows
    )
    return text.getvalue()


def strict_json(value: object, indent: int | None = None) -> str:
    """The value as valid JSON, which has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)
