"""What a fit says about its orders, and about whether the data show memory."""

from collections.abc import Sequence
from typing import Any

from lightning_modules.fields.expressions import parameter
from lightning_modules.fields.system import ORDER, Model
from lightning_modules.fitting.fractional import HIGHEST_ORDER, LOWEST_ORDER, has_slopes
from lightning_modules.reporting.order_interval import RESOLUTION, Interval
from lightning_modules.structure.rivals import DECISIVE, Contest

# An interval wider than this says that the data do not determine the order.
UNDETERMINED = 0.1
# A model that leaves this share of the variance unexplained, beyond noise, proves nothing. A
# network and a field have no ordinary rivals of their own kind, so they must leave less.
MOST_MISFIT, MOST_UNRIVALLED = 1e-2, 1e-4


def orders(model: Model) -> list[float]:
    return model.parameters[ORDER].values.tolist() or [1.0]


def labels(model: Model, stem: str, joint: str = "/") -> list[str]:
    """For each order, with the name of its state where there are several."""
    system = model.system
    count = len(orders(model))
    owners = (system.states[system.orders.index(parameter(ORDER, k))] for k in range(count))
    return [stem + joint + name for name in owners] if count > 1 else [stem]


def verdict(model: Model, found: Sequence[Interval] | None, contest: Contest | None) -> bool | None:
    """Whether the data show memory, or None where they cannot tell or it was not sought.

    `contest` is that of the best fractional model, which need not be the one that is delivered.
    """
    if not model.system.orders or (contest and contest.rival):
        return False
    whole = (
        all(each.low <= 1 <= each.high for each in found) if found else set(orders(model)) == {1}
    )
    if whole:
        narrow = all(each.high - each.low <= UNDETERMINED for each in found or ())
        # A sum of exponentials that leaves a misfit may be standing in for a power law.
        mimic = model.system.hides_states and contest and contest.misfit > MOST_UNRIVALLED
        return False if narrow and not mimic else None
    if contest is None or max(orders(model)) >= HIGHEST_ORDER:
        return None
    unrivalled = model.networks or model.system.domain
    adequate = contest.misfit <= (MOST_UNRIVALLED if unrivalled else MOST_MISFIT)
    return (contest.lead > DECISIVE and adequate and not contest.outfitted) or None


def facts(
    model: Model, found: Sequence[Interval] | None, contest: Contest | None, lone_curve: bool
) -> dict[str, Any]:
    """`found` has an interval for each order, if they were sought."""
    values = orders(model)
    unsought = Interval(LOWEST_ORDER, 1.0 if max(values) <= 1 else HIGHEST_ORDER, [])
    lows = [each.low for each in found or [unsought] * len(values)]
    highs = [each.high for each in found or [unsought] * len(values)]
    memory = verdict(model, found, contest)
    result: dict[str, Any] = {"alpha": sum(values) / len(values), "memory": memory}
    result |= {"alpha_low": min(lows), "alpha_high": max(highs)}
    for stem, own in (("alpha", values), ("alpha_low", lows), ("alpha_high", highs)):
        result |= dict(zip(labels(model, stem), own, strict=True))
    triples = [*zip(values, lows, highs, strict=True)]
    symbols = labels(model, "α", " of ") if model.system.orders else []
    if found and symbols:
        result["intervals"] = dict(zip(labels(model, "alpha"), triples, strict=True))
    lines = [
        f"{symbol} = {alpha:.4f}"
        + (f", with the 95 % interval [{low:.4f}, {high:.4f}]." if found else NOT_SOUGHT)
        for symbol, (alpha, low, high) in zip(symbols, triples, strict=False)
    ]
    notes = [
        note
        for symbol, own in zip(symbols, triples, strict=False)
        for note in _order_notes(symbol, *own, bool(found))
    ]
    if lone_curve and found and symbols:
        notes.append(
            "This α assumes the simplest field that fits, since one curve can suit most orders."
        )
    return result | {"lines": lines, "notes": notes + _memory_notes(model, memory, contest)}


NOT_SOUGHT = ". No interval was sought for it."


def _order_notes(symbol: str, alpha: float, low: float, high: float, sought: bool) -> list[str]:
    notes = []
    if not LOWEST_ORDER + RESOLUTION < alpha < HIGHEST_ORDER - RESOLUTION:
        notes.append(f"{symbol} is at its bound of {alpha:.2f}, so the best order may lie beyond.")
    if sought and high - low > UNDETERMINED:
        notes.append(
            f"The data do not determine {symbol}: each order in the interval has a field that "
            "fits. More initial states would narrow it."
        )
    return notes


def _memory_notes(model: Model, memory: bool | None, contest: Contest | None) -> list[str]:
    system = model.system
    notes = []
    if max(orders(model)) > 1 and not has_slopes(model):
        notes.append("An order above 1 needs a starting slope, which is taken to be zero.")
    if not system.orders:
        hidden = len(system.states) - len(system.measured)
        notes.append(
            f"This is an ordinary model with {hidden} hidden state(s), which explains the data "
            "better than the best fractional one. --model.ordinary false keeps the latter."
        )
    if memory:
        notes.append("The data show memory: no ordinary model that was tried does as well.")
    elif memory is False:
        notes.append("The data show no memory: an ordinary differential equation does as well.")
    elif contest is not None:
        notes.append("The data cannot tell memory from hidden states of an ordinary system.")
    return notes
