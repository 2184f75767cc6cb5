"""The error that every solver raises in place of a result that cannot be trusted."""


class SolverError(RuntimeError):
    """A solve failed at `time`, first in the batch's `sample`."""

    def __init__(self, cause: str, time: float, sample: int) -> None:
        super().__init__(cause, time, sample)
        self.cause = cause
        self.time = time
        self.sample = sample

    def __str__(self) -> str:
        return f"at t = {self.time:.6g} in sample {self.sample}: {self.cause}"
