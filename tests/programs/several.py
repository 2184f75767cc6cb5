"""Runs several `fieldfit` commands for one price of imports, and has callbacks to watch them.

Usage: python several.py '[["fit", ...], ["test", ...]]'
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from lightning import Callback

import cli
from datamodules import ordinary, partial, targets


class Kill(Callback):
    """Sends a signal to all of the run's processes, in the middle of this stage."""

    def __init__(self, stage: str, name: str = "SIGKILL"):
        self.stage, self.name = stage, name

    def on_train_batch_end(self, trainer, model, *_):
        now = model.schedule.stage.name + model.schedule.suffix
        if now.startswith(self.stage) and trainer.is_global_zero:
            os.killpg(0, signal.Signals[self.name])


class Terminate(Callback):
    """One process gets SIGTERM just before this stage's step, in which the processes gather."""

    def __init__(self, stage: str, rank: int):
        self.stage, self.rank = stage, rank

    def on_train_batch_start(self, trainer, model, *_):
        if model.schedule.stage.name == self.stage and trainer.global_rank == self.rank:
            signal.raise_signal(signal.SIGTERM)


class Witness(Callback):
    """Saves this process's final weights, and how many trajectories it solved and smoothed."""

    def setup(self, trainer, model, stage):
        self.counts = {"solve": 0, "smoothed": 0}
        self.originals = []
        for module, name, place in (
            (ordinary, "solve", 1),
            (partial, "solve", 2),
            (targets, "smoothed", 0),
        ):
            original = getattr(module, name)
            self.originals.append((module, name, original))

            def counting(*args, name=name, place=place, original=original):
                self.counts[name] += len(args[place])
                return original(*args)

            setattr(module, name, counting)

    def teardown(self, trainer, model, stage):
        for original in self.originals:
            setattr(*original)
        seen = {"weights": torch.tensor(model.fitted.parameters.flat.values), **self.counts}
        torch.save(seen, Path(trainer.default_root_dir) / f"rank{trainer.global_rank}.pt")


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        cli.main(command)
