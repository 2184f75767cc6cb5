"""Meets a tolerance by collocation or by the trapezoid rule, whichever suits the problem."""

from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from solvers.errors import SolverError
from solvers.fractional.adaptation import Adaptation
from solvers.fractional.problem import Guess, Problem, Solution
from solvers.fractional.refinement import solve_to_tolerance

# Below this tolerance the trapezoid rule takes over 10,000 steps on the easiest problems.
TRAPEZOID_REACH = 1e-8
# Unknowns of a step, stages × states, above which Newton's method makes collocation the slower.
MOST_UNKNOWNS = 1024
# With kinks, the trapezoid rule is the faster on up to this many steps for a row of collocation.
STEPS_PER_ROW = 8


def meet_tolerance(
    problem: Problem, times: Tensor, tol: float, max_steps: int, guess: Guess | None, choose: bool
) -> tuple[Solution, Tensor]:
    """A solution, and its states at `times`. With `choose`, the trapezoid rule may stand in."""

    def second_order(most_steps: int) -> tuple[Solution, Tensor]:
        plain = replace(problem, collocation=0)
        solution = solve_to_tolerance(plain, times, tol, most_steps, guess)
        return solution, solution.at(times)

    choose = choose and tol >= TRAPEZOID_REACH
    large = problem.collocation * problem.y0.shape[1] > MOST_UNKNOWNS
    chosen_before = guess is not None and not guess.collocated
    if not problem.collocation or (choose and (large or chosen_before)):
        return second_order(max_steps)
    adaptation, untried = Adaptation(problem, times, tol, max_steps, guess), choose
    try:
        while (result := adaptation.round()) is None:
            if untried and adaptation.seems_rough:
                untried = False
                with suppress(SolverError):
                    return second_order(min(max_steps, STEPS_PER_ROW * adaptation.rows))
    except SolverError:
        if not choose:
            raise
        return second_order(max_steps)
    return result
