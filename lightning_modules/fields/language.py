"""What a user's statements mean: a model whose parameters are still unknown."""

import ast
import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from datamodules.errors import InputError
from lightning_modules.fields import expressions as e
from lightning_modules.fields.expressions import TIME, ZERO, Expr, nodes
from lightning_modules.fields.grammar import Kind, Statement
from lightning_modules.fields.naming import name_of, quoted
from lightning_modules.fields.networks import Network
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import NAMED, Delay, Model, System, Term

FUNCTIONS = ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "abs", "sign", "min", "max", "net")
OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
# With the abbreviations written out: an expression's parts, and how deep they are nested.
MOST_PARTS, MOST_LEVELS = 20_000, 150
MOST_STATES, MOST_PARAMETERS, MOST_NETWORKS = 256, 500, 16


class Unknown(NamedTuple):
    """A `net(...)`. Its `value` is a line in its arguments, plus the network of this name."""

    name: str
    label: str  # the left side of its statement
    words: tuple[str, ...]  # its arguments as they were written
    args: tuple[Expr, ...]
    value: Expr


class Written(NamedTuple):
    model: Model
    unknowns: tuple[Unknown, ...]


def _power(base: Expr, exponent: Expr) -> Expr:
    """A root of a level that has fallen just below zero is zero, so that a solver can go on."""
    if exponent.op == "number" and exponent.value.is_integer():
        return (
            e.product([base] * int(exponent.value)) if 0 <= exponent.value <= 4 else base**exponent
        )
    return e.call("max", base, ZERO) ** exponent


class _Reader:
    """Gives the expression for each statement, and collects what they mention."""

    def __init__(self, statements: Sequence[Statement], system: System) -> None:
        self.system = system
        self.leaves = {name_of(leaf, system): leaf for leaf in reversed(system.inputs)}
        self.leaves = {"pi": e.number(math.pi)} | self.leaves
        self.given = {(each.kind, each.name): each for each in statements}
        self.parameters: dict[str, Expr] = {}
        self.delays: list[Delay] = []
        self.unknowns: list[Unknown] = []
        self._known: dict[Statement, Expr] = {}
        self._open: list[Statement] = []
        self._sizes: dict[int, tuple[Expr, int, int]] = {}

    def read(self, statement: Statement) -> Expr:
        if statement in self._open:
            circle = [each.name for each in self._open[self._open.index(statement) :]]
            path = " → ".join([*circle, statement.name])
            self._open[-1].refuse(None, f"this is defined in a circle: {path}")
        if statement not in self._known:
            self._open.append(statement)
            try:
                self._known[statement] = self._expr(statement.tree)
            except RecursionError:
                statement.refuse(None, "this statement has too many parts")
            self._open.pop()
        return self._known[statement]

    def _size(self, expr: Expr) -> tuple[int, int]:
        """Its parts and its levels, counted without walking what abbreviations repeat."""
        if id(expr) not in self._sizes:
            parts, levels = zip((0, 0), *map(self._size, expr.args), strict=True)
            self._sizes[id(expr)] = expr, 1 + sum(parts), 1 + max(levels)
        return self._sizes[id(expr)][1:]

    def _expr(self, node: ast.expr) -> Expr:
        found = self._meaning(node)
        parts, levels = self._size(found)
        if parts > MOST_PARTS or levels > MOST_LEVELS:
            self._open[-1].refuse(node, "this statement has too many parts")
        return found

    def _meaning(self, node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=float(value)) if math.isfinite(value):
                return e.number(value)
            case ast.Name():
                return self._named(node)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                return -self._expr(operand) if isinstance(sign, ast.USub) else self._expr(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in OPERATORS:
                first, second = self._expr(left), self._expr(right)
                if isinstance(sign, ast.Pow):
                    return _power(first, second)
                return e.call(OPERATORS[type(sign)], first, second)
            case ast.Call(func=ast.Name() as function, args=args, keywords=[]):
                return self._call(function, args)
        reason = "this is not a number, a name, a function or one of + - * / ^"
        return self._open[-1].refuse(node, reason)

    def _named(self, node: ast.Name) -> Expr:
        statement = self._open[-1]
        name = statement.name_at(node)
        if ("definition", name) in self.given:
            return self.read(self.given["definition", name])
        if name in self.leaves:
            return self.leaves[name]
        stem, _, axes = name.rpartition("_")
        domain = self.system.domain
        if domain and stem in self.leaves and axes and set(axes) <= set("".join(domain.axes)):
            statement.refuse(node, f"{name} is not among the derivatives; see --model.order")
        return self.parameters.setdefault(name, e.parameter(NAMED, len(self.parameters)))

    def _call(self, node: ast.Name, given: list[ast.expr]) -> Expr:
        statement, args = self._open[-1], [*map(self._expr, given)]
        name = statement.name_at(node)
        if name in self.leaves and name != "pi" and len(args) == 1:
            return self._at_time(node, self.leaves[name], args[0])
        if name not in FUNCTIONS:
            near = difflib.get_close_matches({"ln": "log"}.get(name, name.lower()), FUNCTIONS, 1)
            hint = f"did you mean {near[0]}?" if near else f"those are {' '.join(FUNCTIONS)}"
            statement.refuse(node, f"{name} is not a function or a control; {hint}")
        least, most = {"min": (2, 64), "max": (2, 64), "net": (1, 64)}.get(name, (1, 1))
        if not least <= len(args) <= most:
            statement.refuse(node, f"{name} takes {least}{' or more' * (most > 1)} argument(s)")
        if name == "net":
            return self._unknown(statement, args, tuple(map(statement.words, given)))
        found = e.call("max", args[0], ZERO) if name == "sqrt" else args[0]
        for later in args[1:]:
            found = e.call(name, found, later)
        return found if args[1:] else e.call(name, found)

    def _at_time(self, node: ast.Name, leaf: Expr, time: Expr) -> Expr:
        """x(t), a start's x(0), or a control's u(t - lag)."""
        statement, lag = self._open[-1], ZERO
        if time == TIME or (time == ZERO and statement.kind == "start"):
            return leaf
        while time.op in ("add", "sub"):
            lag += time.args[1] if time.op == "sub" else -time.args[1]
            time = time.args[0]
        if leaf.op != "control":
            statement.refuse(node, "only a control can be delayed; write a product with *")
        leaves = {node.op for node in nodes([lag]) if not node.args or node.op == "net"}
        if time != TIME or leaves - {"number", "parameter"}:
            statement.refuse(node, "a delay is written u(t - lag), with a constant lag")
        if (delay := Delay(leaf.value, lag)) not in self.delays:
            self.delays.append(delay)
        return e.delayed(self.delays.index(delay))

    def _unknown(self, statement: Statement, args: list[Expr], words: tuple[str, ...]) -> Expr:
        name = f"net {len(self.unknowns) + 1}"
        line = (e.parameter(line_of(name), k) * arg for k, arg in enumerate([e.ONE, *args]))
        value = sum(line, ZERO) + e.net(name, args, 0)
        label = statement.text[: statement.right].rstrip("+= ")
        self.unknowns.append(Unknown(name, label, words, tuple(args), value))
        return value

    def start(self, statement: Statement, waiting: tuple[str, ...] = ()) -> Expr:
        """With the other states' written starts in place of those states."""
        if statement.name in waiting:
            path = " → ".join(f"{name}(0)" for name in (*waiting, statement.name))
            statement.refuse(None, f"this is defined in a circle: {path}")
        expr, changes = self.read(statement), {}
        for leaf in (leaf for leaf in nodes([expr]) if leaf.op == "state"):
            if other := self.given.get(("start", self.system.states[leaf.value])):
                changes[leaf] = self.start(other, (*waiting, statement.name))
        found = e.substituted(expr, changes)
        if self._size(found)[0] > MOST_PARTS or len(waiting) > MOST_LEVELS / 10:
            statement.refuse(None, "this statement has too many parts")
        return found


def line_of(network: str) -> str:
    """The block of the line that stands beside a network."""
    return f"{network} line"


def _check(statements: Sequence[Statement], data: System) -> None:
    """That each statement has its place, and each measured column a statement."""
    kinds: dict[str, list[Kind]] = {}
    for each in statements:
        earlier = kinds.setdefault(each.name, [])
        defines = {"rate", "definition"}
        if each.name in data.controls:
            each.refuse(None, f"{each.name} is a control, so the data give it")
        if each.kind != "jump" and (each.kind in earlier or defines <= {each.kind, *earlier}):
            each.refuse(None, f"{each.name} has a statement of this kind already")
        earlier.append(each.kind)
    for each in statements:
        if each.kind in ("start", "jump") and "rate" not in kinds[each.name]:
            each.refuse(None, f"{each.name} is no state, since there is no {each.name}' = ...")
    for name in (name for name in data.measured if name not in kinds):
        near = [own for own in kinds if own.casefold() == name.casefold()]
        hint = f"; {near[0]} differs from it only by case" if near else ""
        raise InputError(
            f"--model.equations has no statement for the measured {name!r}: write "
            f"{quoted(name)}' = ... for a state, or {quoted(name)} = ... for an output{hint}"
        )


def _within(count: int, most: int, what: str) -> None:
    if count > most:
        raise InputError(f"--model.equations has {count} {what}: the limit is {most}")


def written(statements: Sequence[Statement], data: System) -> Written:
    """`data` is a system of the measured states alone, with their scales.

    Named parameters are 1, hidden states have the scale 1, and each network is silent.
    """
    _check(statements, data)
    own = [each.name for each in statements if each.kind == "rate"]
    if not own:
        raise InputError('--model.equations needs a state, as in "x\' = -k*x"')
    _within(len(own), MOST_STATES, "states")
    states = (*(k for k in data.measured if k in own), *(k for k in own if k not in data.measured))
    scales = dict(zip(data.measured, zip(data.centre, data.spread, strict=True), strict=False))
    centre, spread = zip(*(scales.get(name, (0.0, 1.0)) for name in states), strict=True)
    shown = [e.state(states.index(k)) if k in states else ZERO for k in data.measured]
    system = replace(data, states=states, outputs=tuple(shown), centre=centre, spread=spread)
    reader = _Reader(statements, system)

    def attached(kind: Kind, read: Callable[[Statement], Expr]) -> tuple[Term, ...]:
        return tuple(Term(states.index(k.name), read(k)) for k in statements if k.kind == kind)

    for each in statements:  # in their order, which is then that of the parameters
        controls = [leaf for leaf in nodes([reader.read(each)]) if leaf.op == "control"]
        if each.kind == "jump" and not controls:
            each.refuse(None, "a jump needs a control, whose rows that are not zero say when")
    defined = (reader.given.get(("definition", name)) for name in data.measured)
    system = replace(
        system,
        rates=tuple(reader.read(reader.given["rate", name]) for name in states),
        outputs=tuple(reader.read(k) if k else x for k, x in zip(defined, shown, strict=True)),
        starts=attached("start", reader.start),
        jumps=attached("jump", reader.read),
        delays=tuple(reader.delays),
        names=tuple(reader.parameters),
        statements=tuple(each.text for each in statements),
        terms=(),
    )
    _within(len(system.names), MOST_PARAMETERS, "parameters")
    _within(len(reader.unknowns), MOST_NETWORKS, "networks")
    unknowns = [each for each in reader.unknowns if each.value in system.parts]
    model = Model(system).with_block(NAMED, Block.of([1.0] * len(system.names)))
    for name, _, _, args, _ in unknowns:
        count = len(args)
        silent = Network(name, "tanh", (count, 1), (0.0,) * count, (1.0,) * count, (0.0,))
        model = model.where(networks=(*model.system.networks, silent))
        model = model.with_block(name, Block.of([0.0] * (count + 1), free=False))
        model = model.with_block(line_of(name), Block.of([0.0] * (count + 1)))
    return Written(model, tuple(unknowns))
