"""A field's polynomial, in the user's units."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from lightning_modules.fields.field import Field, angle_names


def coefficients(field: Field) -> Tensor:
    """(terms, outputs): each multiplies a product of (input − offset)."""
    sizes = field.size.new_tensor([float(field.size[term].prod()) for term in field.terms])
    return field.coefficients.detach() * field.mask * field.rate_scale / sizes[:, None]


def right_hand_sides(field: Field, names: Sequence[str], scale: Tensor | float = 1.0) -> list[str]:
    """One for each output, such as '-0.1 x^3 + 2 y^3 + network'. `scale` multiplies the rates."""

    names = [f"[{name}]" if " " in name else name for name in names]
    names += angle_names([names[k] for k in field.angles])

    def factor(place: int, power: int) -> str:
        offset, name = float(field.offset[place]), names[place]
        base = f"({name} {'-' if offset > 0 else '+'} {abs(offset):.12g})" if offset else name
        return base if power == 1 else f"{base}^{power}"

    sides = []
    for column, network in zip(
        (coefficients(field) * scale).T.tolist(), field.network_scale, strict=True
    ):
        parts = [
            " ".join([f"{value:.6g}", *(factor(*item) for item in Counter(term).items())])
            for value, term in zip(column, field.terms, strict=True)
            if value
        ]
        parts += ["network"] if network and field.uses_network else []
        sides.append(" + ".join(parts).replace("+ -", "- ") or "0")
    return sides
