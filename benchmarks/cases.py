"""The ODE cases on which fieldfit and its peers are compared: data, split and test of each."""

from dataclasses import dataclass
from pathlib import Path

import torch
from harness import WORK
from systems import FORCED

from datamodules import FileData, OrdinaryData, Trajectories
from datamodules.base import TrajectoryData

NOISE = 0.05
NOISY = ", 5 % noise"
GENERATED = [name + noise for name in ("cubic2d", *FORCED) for noise in ("", NOISY)]
MEASURED = ["lynx and hare", "Silverbox arrow", "Cascaded Tanks", "double pendulum", "drone"]
HISTORY = 50


@dataclass
class Case:
    """`hidden` tells the peers that the rate of each state is a further, unmeasured state."""

    config: str
    options: dict[str, object]
    source: TrajectoryData
    test: Trajectories
    hidden: bool = False

    @property
    def arguments(self) -> list[object]:
        pairs = [(f"--data.{name}", value) for name, value in self.options.items()]
        return [self.config, *(word for pair in pairs for word in pair)]


def _file(test: Trajectories, hidden: bool = False, **options: object) -> Case:
    return Case("fnode/file", options, FileData(**options), test, hidden)


def _scored(**options: object) -> Trajectories:
    return FileData(**options).test_sets()[0]


def generated(case: str, seed: int) -> Case:
    name, noise = case.removesuffix(NOISY), NOISE * case.endswith(NOISY)
    if name == "cubic2d":
        options = {"noise": noise, "seed": seed}
        source = OrdinaryData(name, **options)
        return Case("fnode/cubic2d", options, source, source.test_sets()[0])
    FORCED[name].save(WORK / "train.csv", 30, 2 * seed, noise)
    FORCED[name].save(WORK / "new.csv", 20, 2 * seed + 1)
    columns = {"time": "t", "states": ["x", "y"], "controls": "u", "trajectory": "run"}
    test = _scored(path=str(WORK / "new.csv"), **columns)
    return _file(test, path=str(WORK / "train.csv"), **columns)


def _stretches(span: float, hidden: bool, **options: object) -> Case:
    """Free runs of this length, from every 10th row of each record's last fifth."""
    options["split"] = [0.64, 0.16, 0.2]
    test = _scored(**options)
    bounds = zip(test.context.tolist(), test.lengths.tolist(), strict=True)
    rows, starts = torch.tensor(
        [
            (k, start)
            for k, (first, end) in enumerate(bounds)
            for start in range(first, end - 10, 10)
        ]
    ).T
    ends = torch.searchsorted(test.times[rows], test.times[rows, starts - 1, None] + span * 1.001)
    windows = test.cut(rows, starts - HISTORY, ends[:, 0].minimum(test.lengths[rows]), HISTORY)
    return _file(windows, hidden, **options)


def measured(case: str, folder: Path) -> Case:
    if case == "lynx and hare":  # too short to hold anything out: a free run over the record
        options = {"path": str(folder / "lynx-hare.csv"), "time": "Year"}
        options |= {"states": ["Lynx", "Hare"]}
        return _file(_scored(**options), **options)
    if case == "Silverbox arrow":
        options = {"path": str(folder / "silverbox.csv"), "dt": 1 / 610.35}
        options |= {"states": "V2", "controls": "V1"}
        test = _scored(**options, rows="100:40575", context=HISTORY)
        return _file(test, True, **options, rows="40650:105712")
    if case == "Cascaded Tanks":
        options = {"path": str(folder / "cascaded-tanks.csv"), "dt": 4}
        test = _scored(**options, states="yVal", controls="uVal", context=HISTORY)
        return _file(test, True, **options, states="yEst", controls="uEst")
    if case == "double pendulum":
        path = str(folder / "double-pendulum.txt")
        return _stretches(0.5, False, path=path, time=1, trajectory=0, states=[2, 3, 4, 5])
    path = str(folder / "drone.csv")
    return _stretches(500, True, path=path, time="tempo_ms", states="angulo_deg", controls="u_pct")
