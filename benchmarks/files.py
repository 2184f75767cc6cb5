"""Reading a table of ten million rows, beside `pandas.read_csv`.

python benchmarks/files.py
"""

import math
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import WORK, header, row

from datamodules import FileData

ROWS = 10_000_000


def main() -> None:
    t = np.arange(ROWS) / 100
    columns = {
        "run": np.arange(ROWS) // 10_000,
        "t": t,
        "x": np.sin(t).round(8),
        "u": np.cos(t / 3).round(8),
    }
    path = WORK / "large.csv"
    pyarrow.csv.write_csv(pa.table(columns), path)
    header("Trajectories", "fieldfit, s", "pandas, s", "Ratio")
    for count, trajectory in ((1, None), (1000, "run")):
        ours = peer = math.inf
        for _ in range(3):  # the best of three, since fresh memory is slow to come by
            begin = time.perf_counter()
            pd.read_csv(path)
            middle = time.perf_counter()
            FileData(str(path), "t", states="x", controls="u", trajectory=trajectory).observed()
            ours, peer = min(ours, time.perf_counter() - middle), min(peer, middle - begin)
        row(count, ours, peer, ours / peer)
    path.unlink()


if __name__ == "__main__":
    main()
