"""Cuts a user's text into statements, and parses their sides. Nothing in it is ever evaluated."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os.path import expanduser, isfile
from pathlib import Path
from typing import Literal, NoReturn

from datamodules.errors import InputError, require
from lightning_modules.fields.naming import IDENTIFIER

LONGEST, DEEPEST = 100_000, 40
NAME = rf"`(?:[^`]|``)+`|{IDENTIFIER}"
TOKEN = re.compile(
    rf"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<name>{NAME})"
    r"|(?P<space>\s+)|(?P<sign>\*\*|[-+*/^(),])|."
)
# What a word processor makes of the signs.
TYPESET = str.maketrans("′’−–·×", "''--**")
Kind = Literal["rate", "start", "jump", "definition"]
LEFT: dict[Kind, str] = {
    "rate": rf"(?:({NAME})\s*'|d({NAME})\s*/\s*dt)\s*=",
    "start": rf"({NAME})\s*\(\s*0\s*\)\s*=",
    "jump": rf"({NAME})\s*\+=",
    "definition": rf"({NAME})\s*=",
}


def _unquoted(name: str) -> str:
    return name[1:-1].replace("``", "`") if name.startswith("`") else name


def refuse(text: str, place: int, reason: str) -> NoReturn:
    """With a mark under the place in the statement."""
    first = max(0, place - 60)
    shown = "".join(c if c.isprintable() else " " for c in text[first : place + 30])
    raise InputError(f"--model.equations: {reason}\n    {shown}\n    {' ' * (place - first)}^")


@dataclass(frozen=True)
class Statement:
    """`right` is the place in `text` at which the right side begins."""

    text: str
    kind: Kind
    name: str
    right: int

    @cached_property
    def _masked(self) -> tuple[str, list[int], dict[int, str]]:
        """As Python, with `_` for each name; where each character came from; and the names."""
        source, places, names, depth = "", [], {}, 0
        for token in TOKEN.finditer(_plain(self.text), self.right):
            kind, word, place = token.lastgroup, token[0], token.start()
            depth += (word == "(") - (word == ")")
            if kind is None:
                hint = "; give the derivative a state of its own" * (word == "'")
                refuse(self.text, place, f"{word!r} cannot stand here{hint}")
            if depth > DEEPEST:
                refuse(self.text, place, f"the brackets are nested over {DEEPEST} deep")
            if kind == "name":
                names[len(source)], word = _unquoted(word), "_"
            elif kind == "number":
                word = repr(float(word)).replace("inf", "1e999")
            if kind != "space":
                word = word.replace("^", "**") + " "
                source += word
                places += [place] * len(word)
        return source, [*places, len(self.text)], names

    @cached_property
    def tree(self) -> ast.expr:
        source, places, _ = self._masked
        try:
            return ast.parse(source, mode="eval").body
        except SyntaxError as error:
            place = places[min((error.offset or len(places)) - 1, len(places) - 1)]
            reason = "an operator, a value or a bracket is missing here; write products with *"
            refuse(self.text, place, reason)
        except (RecursionError, MemoryError):
            refuse(self.text, self.right, "this statement has too many parts")

    def name_at(self, node: ast.expr) -> str:
        return self._masked[2][node.col_offset]

    def words(self, node: ast.expr) -> str:
        """As they were written."""
        places = self._masked[1]
        return self.text[places[node.col_offset] : places[(node.end_col_offset or 0) + 1]].strip()

    def refuse(self, node: ast.expr | None, reason: str) -> NoReturn:
        refuse(self.text, self._masked[1][node.col_offset] if node else 0, reason)


def _plain(text: str) -> str:
    """With typeset signs as their plain ones, but for those inside backquotes."""
    return re.sub(r"(`[^`]*`)|[^`]+", lambda part: part[1] or part[0].translate(TYPESET), text)


def text_of(equations: str | Sequence[str]) -> str:
    """From statements, a list of them, or the path of a file of them."""
    if not isinstance(equations, str):
        return "\n".join(equations)
    if not isfile(path := expanduser(equations)):  # noqa: PTH111, PTH113 (they take any text)
        reason = 'is neither a file nor a statement such as "x\' = -k*x"'
        require("=" in equations, f"--model.equations: {equations[:200]!r} {reason}")
        return equations
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(LONGEST + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--model.equations: {path} cannot be read as UTF-8: {error}") from error


def statements(text: str) -> list[Statement]:
    """They are parted by `;` or line ends, and `#` begins a comment."""
    require(len(text) <= LONGEST, f"--model.equations: the limit is {LONGEST} characters")
    found = []
    for comment, part in re.findall(r"(#[^\r\n]*)|((?:`[^`\r\n]*`|[^;#\r\n])+)", text):
        if not comment and (part := part.strip()):
            found.append(_statement(part))
    require(found, "--model.equations has no statement")
    return found


def _statement(text: str) -> Statement:
    for kind, pattern in LEFT.items():
        if left := re.match(pattern, _plain(text)):
            found = Statement(text, kind, _unquoted(left[left.lastindex or 1]), left.end())
            assert found.tree  # so that bad syntax is refused before any data are read
            return found
    name = re.match(NAME, text)
    second = "; a second derivative needs two states, as in x' = v; v' = ..." * ("''" in text)
    forms = "a statement begins as x' =, x(0) =, x += or x =, with an odd name in backquotes"
    refuse(text, name.end() if name else 0, forms + second)
