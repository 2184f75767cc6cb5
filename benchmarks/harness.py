"""Runs fieldfit's commands for the benchmarks, and prints their tables."""

import atexit
import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

WORK = Path(tempfile.mkdtemp(prefix="fieldfit-benchmark-"))
atexit.register(shutil.rmtree, WORK, ignore_errors=True)
QUIET = ("--trainer.enable_progress_bar", "false")
STATEMENT = re.compile(r"(D\^α )?(`[^`]*`|\w+)('|\(0\))? \+?= ")

# Runs the command, then prints the peak memory of its own process.
MEASURED = Path(__file__).with_name("measured.py")


def command(*args: object, fresh: bool = True, **variables: object) -> tuple[str, float, int]:
    """The output, seconds and peak MB of `fieldfit args`. A `fresh` process pays for imports."""
    words = [*map(str, args), *(QUIET if args[0] in ("fit", "validate", "test", "predict") else ())]
    begin = time.perf_counter()
    if fresh:
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            [sys.executable, MEASURED, *words], capture_output=True, text=True, env=environment
        )
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout, time.perf_counter() - begin, int(done.stderr.split()[-1]) // 1024
    from cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(words)
    return output.getvalue(), time.perf_counter() - begin, 0


@dataclass
class Fitted:
    summary: str
    seconds: float
    megabytes: int

    @property
    def equation(self) -> str:
        return "; ".join(line for line in self.summary.splitlines() if STATEMENT.match(line))

    @property
    def stages(self) -> str:
        lines = [line for line in self.summary.splitlines() if re.match(r"  \S", line)]
        return ", ".join(line[:36].strip() for line in lines if "not kept" not in line)

    @property
    def checkpoint(self) -> str:
        return self.summary.rsplit("Checkpoint: ", 1)[1].strip()

    def watched(self) -> float:
        """The seconds that a callback of `stopwatch` has printed."""
        return float(re.search(r"Seconds for .*: (.*)", self.summary)[1])

    def test(self, *args: object) -> dict[str, float]:
        output = WORK / "metrics.json"
        command(
            "test",
            "--ckpt_path",
            self.checkpoint,
            "--output",
            output,
            "--trainer.logger",
            "false",
            *args,
            fresh=False,
        )
        return json.loads(output.read_text())


def fit(config: str, *args: object, **options: object) -> Fitted:
    return Fitted(
        *command("fit", "--config", config, "--trainer.default_root_dir", WORK, *args, **options)
    )


def header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{'---|' * len(names)}", flush=True)


def row(*cells: object) -> None:
    print(
        f"| {' | '.join(f'{c:.3g}' if isinstance(c, float) else str(c) for c in cells)} |",
        flush=True,
    )
