"""A system as data: operations on registers, and what a reverse sweep over them needs.

The first registers hold the states, then the other inputs. Each result is a sum of products of
two registers, which needs no dispatch, and most equations are little else.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

OPERATIONS = (
    *("mul", "add", "sub", "div", "pow", "min", "max"),
    *("copy", "sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "abs", "sign", "dense"),
)
MUL, ADD, SUB, DIV, POW, MIN, MAX = range(7)
COPY, SIN, COS, TAN, EXP, LOG, SQRT, TANH, ABS, SIGN, DENSE = range(7, len(OPERATIONS))
ACTIVATIONS = (None, "tanh", "silu")
TANH_LAYER, SILU_LAYER = 1, 2


class Program(NamedTuple):
    """What the kernel reads. `ends` cuts the four lists after it by result."""

    states: int
    results: int
    length: int
    size: int  # the number of registers
    code: np.ndarray  # operation, target, first operand, and second operand or layer
    layers: np.ndarray  # inputs, outputs, activation, place in `weights`, two columns
    ends: np.ndarray
    products: np.ndarray  # two registers
    sweep: np.ndarray  # the lines of code that a result rests on, last first
    runs: np.ndarray  # the states that it rests on: a first one, and how many follow
    reads: np.ndarray  # the parameters that it rests on: a register, and a column or −1
    registers: np.ndarray  # with the constants and the parameters in place
    weights: np.ndarray  # for each layer, its matrix with the bias as a last row, and the transpose


class Tape:
    """Is recorded once for a system, and then bound to any values of its parameters.

    A parameter is known by its place in one vector of them all.
    """

    def __init__(self, states: int, inputs: int) -> None:
        self._states, self._registers = states, [0.0] * inputs
        self._code: list[tuple[int, int, int, int]] = []
        self._layers: list[tuple[int, int, int, int]] = []
        self._parameters: dict[int, int] = {}  # a register's place in the vector
        self._lines: dict[int, int] = {}  # the line of code that writes a register

    def constant(self, value: float) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def parameter(self, place: int) -> int:
        self._parameters[register := self.constant(0.0)] = place
        return register

    def apply(self, operation: str, first: int, second: int | None = None) -> int:
        return self._write(
            OPERATIONS.index(operation, 0, DENSE), first, first if second is None else second
        )

    def dense(self, inputs: Sequence[int], outputs: int, activation: str | None, at: int) -> range:
        """A layer whose (inputs + 1, outputs) weights begin `at` this place in the vector."""
        if not isinstance(inputs, range):
            inputs = [self.apply("copy", register) for register in inputs]
        self._layers.append((len(inputs), outputs, ACTIVATIONS.index(activation), at))
        # As many registers again are for what its derivative needs.
        first = self._write(DENSE, inputs[0], len(self._layers) - 1, 2 * outputs)
        return range(first, first + outputs)

    def _write(self, operation: int, first: int, second: int, count: int = 1) -> int:
        target = len(self._registers)
        self._registers += [0.0] * count
        self._lines.update(dict.fromkeys(range(target, target + count), len(self._code)))
        self._code.append((operation, target, first, second))
        return target

    def _reached(self, registers: Iterable[int]) -> set[int]:
        found, waiting, seen = set(), list(registers), set()
        while waiting:
            found.add(register := waiting.pop())
            if (line := self._lines.get(register)) is not None and line not in seen:
                seen.add(line)
                operation, _, first, second = self._code[line]
                dense = operation == DENSE
                waiting += (
                    range(first, first + self._layers[second][0]) if dense else (first, second)
                )
        return found

    def close(self, results: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Each result is the sum of the products of its pairs of registers."""
        products: list[tuple[int, int]] = []
        sweep: list[int] = []
        runs: list[tuple[int, int]] = []
        reads: list[tuple[int, int]] = []
        ends = [(0, 0, 0, 0)]
        for pairs in results:
            reached = sorted(self._reached(register for pair in pairs for register in pair))
            products += pairs
            sweep += sorted({self._lines[k] for k in reached if k in self._lines}, reverse=True)
            states = enumerate(k for k in reached if k < self._states)
            for _, (first, *others) in groupby(states, lambda item: item[1] - item[0]):
                runs.append((first[1], 1 + len(others)))
            reads += [(k, self._parameters[k]) for k in reached if k in self._parameters]
            ends.append((len(products), len(sweep), len(runs), len(reads)))
        tables: list[tuple[Sequence, int]] = [(self._code, 4), ([], 6), (ends, 4), (products, 2)]
        tables += [(sweep, 1), (runs, 2), (reads, 2)]
        self._unbound = Program(
            self._states,
            len(results),
            len(self._code),
            len(self._registers),
            *(np.array(rows, np.int64).reshape(-1, width) for rows, width in tables),
            registers=np.array(self._registers, np.float64),  # type: ignore[misc]
            weights=np.zeros(0),
        )

    def bind(self, values: np.ndarray, free: np.ndarray) -> Program:
        """The `free` parameters get a column each among the sensitivities, in their order.

        A layer's matrix is free as a whole or not at all, and so is its bias.
        """
        program, columns = self._unbound, np.where(free, free.cumsum() - 1, -1)
        registers, reads = program.registers.copy(), program.reads.copy()
        registers[reads[:, 0]], reads[:, 1] = values[reads[:, 1]], columns[reads[:, 1]]
        layers, weights, place = [], [program.weights], 0
        for inputs, outputs, activation, at in self._layers:
            bias = at + inputs * outputs
            table = values[at : bias + outputs].reshape(inputs + 1, outputs)
            layers.append((inputs, outputs, activation, place, columns[at], columns[bias]))
            weights += [table.ravel(), table[:-1].T.ravel()]
            place += (2 * inputs + 1) * outputs
        return program._replace(
            layers=np.array(layers, np.int64).reshape(-1, 6),
            reads=reads,
            registers=registers,
            weights=np.concatenate(weights),
        )
