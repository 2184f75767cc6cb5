import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from scipy.integrate import solve_ivp

from cli import main

os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # as the command does before it imports torch
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["FIELDFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


class Run:
    """A fit through the real command, and the other commands on its checkpoint."""

    def __init__(self, root, *args):
        self.root = root
        self.call("fit", *args, "--trainer.default_root_dir", root)
        (self.checkpoint,) = root.rglob("best.ckpt")
        self.folder = self.checkpoint.parents[1]

    @staticmethod
    def call(*args):
        main([*map(str, args), "--trainer.enable_progress_bar", "false"])

    def test(self, *args, command="test"):
        output = self.root / "metrics.json"
        self.call(
            command,
            "--ckpt_path",
            self.checkpoint,
            "--output",
            output,
            "--trainer.logger",
            "false",
            *args,
        )
        return json.loads(output.read_text())

    def predict(self, path, *args, suffix=".csv"):
        output = self.root / f"predicted{suffix}"
        self.call(
            "predict",
            "--ckpt_path",
            self.checkpoint,
            "--data.path",
            path,
            "--output",
            output,
            *args,
        )
        return pd.read_csv(output) if suffix == ".csv" else output

    def weights(self):
        from lightning_modules import load

        return load(self.checkpoint).fitted.parameters.flat.values

    def stages(self):
        import torch

        saved = torch.load(self.checkpoint.with_name("last.ckpt"), weights_only=True)
        return saved["callbacks"]["Schedule"]["record"]


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    return lambda *args: Run(tmp_path_factory.mktemp("run"), *args)


@pytest.fixture(scope="session")
def program():
    """Gives commands to one of tests/programs, in a process group of its own."""

    def run(name, *commands, status=0, **variables):
        quiet = ["--trainer.enable_progress_bar", "false"]
        words = json.dumps([[*map(str, command), *quiet] for command in commands])
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
        done = subprocess.run(
            [sys.executable, Path(__file__).parent / "programs" / f"{name}.py", words],
            env=os.environ | loopback | {key: str(value) for key, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=300,
            start_new_session=True,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def refused(capsys):
    """Runs a command that must fail, and gives its one message."""

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, args)))
        message = capsys.readouterr().err
        assert stop.value.code == 2
        assert message.count("fieldfit: error: ") == 1
        assert "Traceback" not in message
        return message

    return run


def forced(rate, runs, seed, samples=121, duration=6.0):
    """A table of a two-state system under smooth random forcing, solved by SciPy."""
    random, t, frames = np.random.default_rng(seed), np.linspace(0, duration, samples), []
    for run in range(runs):
        omega, phase = random.uniform(0.5, 2.5, 3), random.uniform(0, 6, 3)

        def u(t, omega=omega, phase=phase):
            return np.sin(np.multiply.outer(t, omega) + phase).sum(-1) / 2

        y0 = random.uniform(-1.5, 1.5, 2)
        y = solve_ivp(
            lambda t, y, u=u: rate(*y, u(t)), (0, duration), y0, "DOP853", t, rtol=1e-10, atol=1e-12
        ).y
        frames.append(pd.DataFrame({"run": run, "t": t, "x": y[0], "v": y[1], "u": u(t)}))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="session")
def table():
    return forced


@pytest.fixture(scope="session")
def duffing():
    return lambda *args, **kwargs: forced(
        lambda x, v, u: [v, u - x - 0.4 * v - 0.5 * x**3], *args, **kwargs
    )


@pytest.fixture(scope="session")
def columns():
    return (
        "--data.time",
        "t",
        "--data.states",
        "[x,v]",
        "--data.controls",
        "[u]",
        "--data.trajectory",
        "run",
    )


@pytest.fixture(scope="session")
def oscillator(fit, duffing, columns, tmp_path_factory):
    """FNODE fitted to a Duffing oscillator, whose training file is then deleted."""
    path = tmp_path_factory.mktemp("data") / "runs.csv"
    duffing(6, 0).to_csv(path, index=False)
    run = fit("--config", "fnode/file", "--data.path", path, *columns)
    path.unlink()
    return run


@pytest.fixture(scope="session")
def example():
    """A model of x and v under u, with every kind of part in use and none of its scalings at 1."""
    from lightning_modules.fields import expressions as e
    from lightning_modules.fields.networks import Network, initialised
    from lightning_modules.fields.system import Model, System, Term
    from lightning_modules.fitting.fractional import with_direct, with_orders

    def make(kind=None, orders=None):
        states, u = (e.state(0), e.state(1)), e.control(0)
        x, v = map(e.output, (0, 1)) if orders else states
        scales = ((0.1, -0.2), (0.8, 1.3), (0.8, 1.3))
        model = Model(System(("x", "v"), ("u",), ("x", "v"), (e.ZERO,) * 2, states, *scales))
        terms = {Term(0, v): 1.0, Term(1, e.call("sin", x)): -1.2, Term(1, v - 0.3): -0.4}
        terms |= {Term(1, x * x * x): -0.2, Term(1, e.call("cos", x - v) * u): 0.7}
        model = model.with_terms(terms | ({Term(0, e.TIME): 0.05} if orders else {}))
        if orders:
            model = with_direct(with_orders(model, orders), np.array([[0.2], [-0.1]]))
            model = model.where(time_unit=7.0)
        if kind:
            scaling = ((0.1, 0.0, -0.3), (1.5, 0.9, 2.0), (0.3, 0.7))
            network, block = initialised(Network("network", kind, (3, 9, 27, 2), *scaling), 0)
            weights = block.values + np.random.default_rng(0).normal(0, 0.1, len(block.values))
            model = model.with_network(network, block._replace(values=weights), (x, v, u))
        return model

    return make
