"""The two Runge-Kutta methods, as tables. In both, the last stage is the end of the step."""

import numpy as np

STAGES = 7


def _table(rows: list[list[float]], embedded: list[float], order: int) -> np.ndarray:
    """A header with the last stage and the step's exponent, the nodes, the matrix, the error."""
    table = np.zeros((STAGES + 2, STAGES))
    for stage, row in enumerate(rows, 1):
        table[stage + 1, : len(row)] = row
        table[1, stage] = sum(row)
    table[0, :2] = len(rows), 1 / order
    table[-1, : len(embedded)] = table[len(rows) + 1, : len(embedded)] - embedded
    return table


# Dormand and Prince (1980), of orders 5 and 4.
EXPLICIT = _table(
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    [5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40],
    5,
)
# The L-stable implicit part of Kennedy and Carpenter's (2003) ARK4(3)6L[2]SA, of orders 4 and 3.
IMPLICIT = _table(
    [
        [1 / 4, 1 / 4],
        [8611 / 62500, -1743 / 31250, 1 / 4],
        [5012029 / 34652500, -654441 / 2922500, 174375 / 388108, 1 / 4],
        [
            *(15267082809 / 155376265600, -71443401 / 120774400),
            *(730878875 / 902184768, 2285395 / 8070912, 1 / 4),
        ],
        [82889 / 524892, 0, 15625 / 83664, 69875 / 102672, -2260 / 8211, 1 / 4],
    ],
    [
        *(4586570599 / 29645900160, 0, 178811875 / 945068544),
        *(814220225 / 1159782912, -3700637 / 11593932, 61727 / 225920),
    ],
    4,
)
METHODS = np.stack([EXPLICIT, IMPLICIT])
