"""A fitted model's report, as a notebook shows it."""

from collections.abc import Iterable
from html import escape
from typing import Any


def _cells(tag: str, values: Iterable[Any]) -> str:
    texts = (f"{value:.6g}" if isinstance(value, float) else value or "" for value in values)
    return f"<tr>{''.join(f'<{tag}>{escape(str(text))}</{tag}>' for text in texts)}</tr>"


def html(kind: str, report: dict[str, Any]) -> str:
    """Names come from a user's file, so all text is escaped."""
    verdict = report["verdict"]
    error = report["error"]
    equations = "\n".join(report["equations"])
    scored = "" if error is None else f", with an error of {error:.2g} of the variance"
    parts = [
        f"<p><b>{kind}: {escape(str(verdict))}</b>{scored}</p>",
        f"<pre>{escape(equations)}</pre>",
    ]
    if notes := report["notes"]:
        parts.append(f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>")
    if parameters := report["parameters"]:
        rows = [_cells("th", ("Parameter", "Value", "95 % from", "to"))]
        for name, found in parameters.items():
            rows.append(_cells("td", (name, found["value"], found["low"], found["high"])))
        parts.append(
            f"<details><summary>Parameters</summary><table>{''.join(rows)}</table></details>"
        )
    return "\n".join(parts)
