"""A model as the source of a Python module that needs only NumPy.

Names and equations come from a user's file or a checkpoint, so they enter it only as string
literals. All else is a number that has been cast, or text from this file.
"""

from collections import Counter
from pprint import pformat
from typing import Any

import numpy as np

from datamodules.errors import require
from lightning_modules.fields.expressions import Expr, nodes, operands, parameter
from lightning_modules.fields.networks import Network
from lightning_modules.fields.system import NAMED, Model
from lightning_modules.reporting.equations import lines
from lightning_modules.using.interface import Interface

FUNCTIONS = {name: name for name in ("sin", "cos", "tan", "exp", "log", "sqrt", "tanh", "sign")}
FUNCTIONS |= {"abs": "abs", "min": "minimum", "max": "maximum", "pow": "power"}
SIGNS = {"add": " + ", "sub": " - ", "mul": " * ", "div": " / "}
ACTIVATIONS = {"tanh": "np.tanh", "silu": "_silu"}
MEANINGS = {
    "rates": "The derivatives of STATES in time, of the Caputo order ALPHA.",
    "outputs": "What is measured: OUTPUTS.",
    "jumps": "What a sample of the controls adds to STATES at once, where it is a dose.",
    "starts": "STATES at t = 0: those with a written start replaced, and the others as given.",
}
HEAD = '''"""A model that fieldfit has fitted. Only NumPy is needed, and the units are the data's.

Each function takes (t, states, controls), with STATES and CONTROLS along the last axes, so that
solve_ivp(rates, span, start, args=(controls,)) solves an ODE. t counts from the trajectory's start.
The controls may be a function of t. DELAYS lists a control and a lag for each dead time: these need
a function, or their own values as `delayed`. A PDE takes its spatial DERIVATIVES as `derivatives`.
"""

import numpy as np
'''
HELPERS = """

def _columns(values, names):
    values = np.asarray(values, float)
    if len(names) == 1 and values.size and values.shape[-1:] != (1,):
        values = values[..., None]
    if values.shape[-1:] != (len(names),):
        raise ValueError(f"an array of shape {values.shape} does not hold {names}")
    return np.moveaxis(values, -1, 0)


def _inputs(t, states, controls, delayed, derivatives):
    if callable(controls):
        earlier = [(np.maximum(t - lag, 0), CONTROLS.index(name)) for name, lag in DELAYS]
        late = [_columns(controls(time), CONTROLS)[k] for time, k in earlier]
        controls = controls(t)
    else:
        late = _columns(delayed, DELAYS)
    x, u = _columns(states, STATES), _columns(controls, CONTROLS)
    return x, u, late, _columns(derivatives, DERIVATIVES)


def _stacked(x, *values):
    return np.stack(np.broadcast_arrays(x[0], *values)[1:], -1)
"""
NETWORK_HELPERS = '''

def _silu(x):
    return x / 2 * (1 + np.tanh(x / 2))


def _network(network, *inputs):
    """The last row of each layer's matrix is its bias."""
    activation, centre, reach, gain, layers = network
    x = (_stacked(inputs, *inputs) - centre) / reach
    for depth, layer in enumerate(layers):
        x = (activation(x) if depth else x) @ layer[:-1] + layer[-1]
    return x * gain
'''


def _literal(value: Any) -> str:
    return pformat(value, width=96, compact=True)


def _array(values: Any) -> str:
    return f"np.array({_literal(np.asarray(values, float).tolist())})"


def _network(model: Model, network: Network) -> str:
    require(
        network.built_in,
        f"the network {network.kind} is torch code, which a file for NumPy alone cannot hold; "
        "export to .pt2 or .onnx",
    )
    ends = np.cumsum(network.parts)[1:-1:2]
    parts = np.split(model.parameters[network.name].values, ends)
    layers = (part.reshape(-1, size) for part, size in zip(parts, network.sizes[1:], strict=True))
    scaling = map(_array, (network.centre, network.reach, network.gain))
    entries = (ACTIVATIONS[network.kind], *scaling, f"[{', '.join(map(_array, layers))}]")
    return "(\n" + "".join(f"    {entry},\n" for entry in entries) + ")"


def _function(model: Model, name: str, exprs: list[Expr], slopes: list[Expr]) -> str:
    """A part that is used twice gets a variable."""
    known: dict[Expr, str] = {}

    def text(expr: Expr, enclosed: bool = False) -> str:
        if expr in known:
            return known[expr]
        if expr.op in SIGNS:
            parts = operands(expr, "add") if expr.op == "add" else expr.args
            inner = (text(part, expr.op != "add" and part.op in SIGNS) for part in parts)
            joined = SIGNS[expr.op].join(inner) or "0.0"
            return f"({joined})" if enclosed else joined
        return _simple(model, expr, [*map(text, expr.args)], slopes)

    uses = Counter(arg for node in nodes(exprs) for arg in node.args)
    body = ["x, u, late, slopes = _inputs(t, states, controls, delayed, derivatives)"]
    for node in nodes(exprs):
        if node.args and uses[node] > 1:
            body.append(f"v{len(known)} = {text(node)}")
            known[node] = f"v{len(known)}"
    body += ["return _stacked(", "    x,", *(f"    {text(expr)}," for expr in exprs), ")"]
    head = f"def {name}(t, states, controls=(), delayed=(), derivatives=()):"
    return "\n    ".join([head, f'"""{MEANINGS[name]}"""', *body])


def _simple(model: Model, expr: Expr, args: list[str], slopes: list[Expr]) -> str:
    """A leaf or a call, which needs no brackets."""
    match expr.op:
        case "number":
            return repr(float(expr.value))
        case "parameter" if expr.value[0] == NAMED:
            return f"PARAMETERS[{str(model.system.names[expr.value[1]])!r}]"
        case "parameter":
            return repr(float(model.parameters[expr.value[0]].values[expr.value[1]]))
        case "time":
            return "t"
        case "state" | "control" | "delayed":
            array = {"state": "x", "control": "u", "delayed": "late"}[expr.op]
            return f"{array}[{int(expr.value)}]"
        case "slope":
            return f"slopes[{slopes.index(expr)}]"
        case "net":
            return f"_network(_NETWORK_{model.networks.index(expr.value)}, {', '.join(args)})"
        case "item":
            return f"{args[0]}[..., {int(expr.value)}]"
    return f"np.{FUNCTIONS[expr.op]}({', '.join(args)})"


def source(model: Model, interface: Interface) -> str:
    metadata = interface.metadata
    slopes = [leaf for leaf in interface.inputs if leaf.op == "slope"]
    names = {key.upper(): metadata[key] for key in ("states", "controls", "outputs")}
    names["DERIVATIVES"] = [metadata["inputs"][interface.inputs.index(leaf)] for leaf in slopes]
    names["EQUATIONS"] = lines(model)
    names |= {"BOUNDARIES": metadata["boundaries"]} if "boundaries" in metadata else {}
    constants: dict[str, Any] = {key: tuple(map(str, each)) for key, each in names.items()}
    constants["DELAYS"] = tuple((str(name), lag) for name, lag in metadata["delays"])
    constants["ALPHA"] = metadata["alpha"]
    results = {"rates": [], "outputs": [*model.system.outputs]} | interface.results
    used = {*nodes(expr for exprs in results.values() for expr in exprs)}
    named = enumerate(
        zip(model.system.names, model.parameters[NAMED].values.tolist(), strict=False)
    )
    constants["PARAMETERS"] = {str(k): x for at, (k, x) in named if parameter(NAMED, at) in used}
    parts = [HEAD, *(f"\n{key} = {_literal(value)}" for key, value in constants.items()), "\n"]
    parts += [f"\n\n{_function(model, *result, slopes)}\n" for result in results.items()]
    parts += [HELPERS, NETWORK_HELPERS * bool(model.networks)]
    for index, network in enumerate(model.system.networks):
        parts.append(f"\n\n_NETWORK_{index} = {_network(model, network)}\n")
    return "".join(parts)
