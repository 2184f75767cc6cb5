"""Tables whose cells are errors over three seeds. No cell is timed, so they run side by side."""

import argparse
import json
import math
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from harness import header, row

SEEDS = (0, 1, 2)


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", help="methods to run; by default all")
    parser.add_argument("--keep", type=Path, help="a file of results, to add to and resume from")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="of one thread each")
    return parser


def summary(values: list[float]) -> str:
    """The median, and the range where the seeds differ."""
    if not values:
        return ""
    if any(map(math.isnan, values)):
        return "failed"
    low, middle, high = (f"{x:.2g}" for x in (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def table(
    title: str,
    cell: Callable[[str, str, int], float],
    methods: Sequence[str],
    cases: Sequence[str],
    args: argparse.Namespace,
    seeded: Callable[[str, str], bool] = lambda method, case: True,
) -> None:
    """Prints `cell(method, case, seed)`, with a row for each case.

    A cell that is not `seeded` is run once: it is slow, or little in it is random.
    """
    lines = args.keep.read_text().splitlines() if args.keep and args.keep.exists() else []
    known = {tuple(key): value for *key, value in map(json.loads, lines)}
    keys = [(title, m, case, seed) for seed in SEEDS for case in cases for m in methods]
    keys = [key for key in keys if key[3] == SEEDS[0] or seeded(*key[1:3])]
    due = [key for key in keys if key not in known and key[1] in (args.only or methods)]
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        running = {pool.submit(cell, *key[1:]): key for key in due}
        for done in as_completed(running):
            key = running[done]
            if error := done.exception():  # the other cells go on, and this one is marked
                print(f"{key} failed: {error!r}", file=sys.stderr, flush=True)
                known[key] = math.nan
                continue
            known[key] = done.result()
            if args.keep:
                with args.keep.open("a") as file:
                    print(json.dumps([*key, known[key]]), file=file)
    del os.environ["OMP_NUM_THREADS"]
    header(title, *methods)
    for case in cases:
        found = [[known.get((title, m, case, seed)) for seed in SEEDS] for m in methods]
        row(case, *(summary([x for x in values if x is not None]) for values in found))
