"""Runs the commands and snippets that the docs show, page by page, in a folder of sample files.

A block that starts with a file's name, as a comment, is saved as that file. Lines that begin with
`make` or `pip` are run by `.ci/run`, and the SLURM script by `test_processes.py`.
"""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cli
from datamodules import systems

ROOT = Path(cli.__file__).parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch, duffing):
    for name, seed in (("runs", 0), ("other", 1), ("new", 2)):
        frame = duffing(6, seed).rename(columns={"v": "y"})
        frame.loc[(frame.t > 0.5) & (name == "new"), ["x", "y"]] = np.nan
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        systems, "__path__", [*systems.__path__, str(tmp_path / "datamodules/systems")]
    )
    return tmp_path


def run_line(words):
    if words[0] in ("make", "pip", "srun"):
        return
    assert words[0] == "fieldfit"
    short = words[1] == "fit" and not any("/file" in word for word in words)
    hardware = ["--trainer.accelerator", "cpu", "--trainer.devices", "1"] * ("gpu" in words)
    cli.main([*words[1:], *hardware, *(["--trainer.max_epochs", "1"] * short)])


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_what_a_page_shows_runs(page, folder, capsys, duffing):
    names, text = {}, page.read_text()
    if "--ckpt_path best.ckpt" in text:
        run_line(
            shlex.split(
                "fieldfit fit --config fnode/file --data.path runs.csv --data.time t "
                "--data.states [x,y] --data.controls [u] --data.trajectory run"
            )
        )
        shutil.copy(next(folder.rglob("best.ckpt")), folder)
    for language, code in BLOCK.findall(text):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            (folder / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                if words := shlex.split(line, comments=True):
                    run_line(words)
    printed = capsys.readouterr().out
    assert "diverge" not in re.sub(r"^\w+/diverged +0$", "", printed, flags=re.MULTILINE)
    for path in folder.rglob("*.json"):
        found = json.loads(path.read_text())
        if "verdict" in found:
            assert found["verdict"] == "good"
        else:
            assert found["test/relative_mse"] < 1e-6
    for path in folder.glob("filled*.csv"):
        np.testing.assert_allclose(pd.read_csv(path).x, duffing(6, 2).x, atol=1e-2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
