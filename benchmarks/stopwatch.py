"""Callbacks that print the time of a step or a fit, and the bare loop to set a step against."""

import statistics
import time

import torch
from lightning import Callback
from torch import nn

WARM_UP = 50
# The options for a fit that is only Adam on the paper's network, and is timed.
ADAM = (
    *("--model.field", "mlp", "--model.epochs", 3, "--model.threshold", 0),
    *("--model.second_order", "false", "--model.finish", "false", "--model.augmentations", 0),
    *("--trainer.callbacks", "stopwatch.Stopwatch"),
)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Stopwatch(Callback):
    """The median over the epochs, from an early step to the last, whose logging is included."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_end(self, trainer, model, outputs, batch, index) -> None:
        if model.schedule.stage.name != "matching":
            return
        if index == WARM_UP:
            self.begin = now(model.device)
        if index + 1 == trainer.num_training_batches:
            self.seconds.append((now(model.device) - self.begin) / (index - WARM_UP))

    def on_train_end(self, trainer, model) -> None:
        model.print(f"\nSeconds for a step: {statistics.median(self.seconds)}")


def bare_step(device: torch.device, fused: bool, dtype: torch.dtype = torch.float64) -> float:
    """The 2-D cubic system's network and batch size, with nothing around them."""
    hidden = [layer for width in (4, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.Linear(64, 2)).to(device, dtype)
    inputs, rates = (torch.randn(100_000, k, device=device, dtype=dtype) for k in (4, 2))
    optimizer, seconds = torch.optim.Adam(network.parameters(), fused=fused or None), []
    for _ in range(3):
        begin = now(device)
        for _ in range(1000):
            rows = torch.randint(len(inputs), (256,), device=device)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(network(inputs[rows]), rates[rows]).backward()
            optimizer.step()
        seconds.append((now(device) - begin) / 1000)
    return statistics.median(seconds)


class FitWatch(Callback):
    """The time from the start of set-up to the delivered model, so without imports."""

    def setup(self, trainer, model, stage) -> None:
        trainer.strategy.barrier()
        self.begin = time.perf_counter()

    def on_fit_end(self, trainer, model) -> None:
        model.print(f"\nSeconds for the fit: {time.perf_counter() - self.begin}")
