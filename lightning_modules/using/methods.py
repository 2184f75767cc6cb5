"""What a user can do with a fitted model in Python."""

from collections.abc import Mapping
from typing import Any

from lightning_modules.evaluation import Forecaster
from lightning_modules.fields.naming import name_of
from lightning_modules.fields.system import Model
from lightning_modules.reporting.equations import lines
from lightning_modules.using.arguments import coefficients
from lightning_modules.using.linearising import linearise
from lightning_modules.using.simulating import Given, simulate


class Usable(Forecaster):
    restored: Model | None

    @property
    def state_names(self) -> tuple[str, ...]:
        """All of the states, the hidden ones too, as the equations call them."""
        system = self.fitted.system
        return tuple(name_of(leaf, system) for leaf in system.inputs[: len(system.states)])

    def simulate(
        self,
        y0: Any,
        t: Any,
        controls: Any = None,
        *,
        history: Any = None,
        state: Any = None,
        parameters: Mapping[str, Any] | None = None,
        hold: bool = False,
        return_state: bool = False,
    ) -> Any:
        """What is measured at the times `t`, as (len(t), [batch,] *grid, measured).

        It is a tensor if the start is one, or if the start, the controls or the parameters need
        gradients, and otherwise a NumPy array. The units are those of the training data.

        Args:
            y0: What is measured at `t[0]`, as ([batch,] *grid, measured). None, if there is a
                `history` or a `state`, or if the equations give every start.
            t: Increasing times. The equations' t and a fractional memory start at the first.
            controls: Their samples at `t`, as (len(t), [batch,] *grid, controls), or constants,
                or a function of one time, which is a tensor if the start is and else a float.
            history: What was measured at the first times of `t`, as (n, [batch,] *grid,
                measured). The state at its end is estimated, and is a constant in the gradients.
            state: All states at `t[0]`, the hidden ones too, in the order of `state_names`.
            parameters: Values in place of some of `coefficients()`, under the same names.
            hold: Each sample of the controls lasts until the next, as a controller's does.
            return_state: Give all of the states too, which are NaN before a history's end.
        """
        given = Given(y0, state, history, controls, parameters)
        model = self.fitted.where(degree=0) if hold else self.fitted
        return simulate(model, t, given, return_state, self.structure.wraps, self.device)

    def coefficients(self) -> dict[str, Any]:
        """Each parameter's value under its name in the report, and each network's weights."""
        return coefficients(self.fitted)

    def linearise(
        self, state: Any = None, controls: Any = None, *, t: float = 0.0, pade: int = 6
    ) -> Any:
        """A `scipy.signal.StateSpace` for small deviations from this state and these controls.

        A dose is an impulse in its control.

        Args:
            state: All states, or only what is measured, and then the hidden ones are as near to
                rest as they can be. By default, a state at rest under the controls.
            controls: One value for each. By default zero.
            t: The time, for equations that depend on it.
            pade: Each delay becomes a Padé filter with this many further states. 0 drops it.
        """
        return linearise(self.fitted, state, controls, t, pade)

    def sympy(self, symbols: bool = False) -> list[Any]:
        """A `sympy.Eq` for each state, and then for the outputs, written starts and jumps.

        States and controls are functions of the symbol t, and a network is an undefined function.
        With `symbols`, named parameters are symbols and not numbers.
        """
        from lightning_modules.using.symbolic import equations  # SymPy is slow to import

        return equations(self.fitted, symbols)

    def extra_repr(self) -> str:
        return "" if self.restored is None else "\n".join(lines(self.restored))
