"""Fields with walls, sensors and far snapshots. Their data are exact solutions."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import brentq

from datamodules.errors import InputError
from datamodules.memory import ArrayData
from datamodules.trajectories import Names
from lightning_modules import FNODE, fit, load
from lightning_modules.fields.domain import Wall
from lightning_modules.fields.expressions import call, parameter, slope, state
from lightning_modules.fields.naming import name_of
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import Model, System, Term
from lightning_modules.flows.partial import PartialFlow
from lightning_modules.structure.boundary import Wish, wishes_of
from lightning_modules.structure.geometry import domain_of
from lightning_modules.structure.walls import freed
from solvers.spectral.space import Operator

T = np.linspace(0, 2, 41)
EVEN = np.linspace(0, 1, 33)
CENTRES = (np.arange(32) + 0.5) / 32
KAPPA = 0.04
# Of sin kx with  u_x = −2 u  at x = 1.
ROBIN = [brentq(lambda k: k / np.tan(k) + 2, n * np.pi + 1, n * np.pi + 3.1) for n in range(4)]


def heat(wave, wavenumbers, x, runs=5, seed=0):
    """(times, runs, points)"""
    k = np.array(wavenumbers)
    sizes = np.random.default_rng(seed).standard_normal((runs, len(k))) / np.arange(1, len(k) + 1)
    return (sizes * np.exp(-KAPPA * k**2 * T[:, None, None])) @ wave(k[:, None] * x)


def noisy(u, share):
    return u + share * u.std() * np.random.default_rng(1).standard_normal(u.shape)


def terms(model):
    system = model.fitted.system

    def name(expr):
        return "*".join(map(name, expr.args)) if expr.args else name_of(expr, system)

    return {name(term.expr): value for term, value in model.fitted.terms.items()}


def walls(model):
    return [wall[3:7] for wall in model.fitted.system.domain.walls]


def near(kind, value=0, transfer=0, gap=0):
    return kind, pytest.approx(value, rel=0.02), pytest.approx(transfer, rel=0.02), gap


@pytest.mark.parametrize("noise", [0.0, 0.02])
@pytest.mark.parametrize(
    ("wave", "wavenumbers", "x", "level", "expected"),
    [
        (np.sin, np.pi * np.arange(1, 5), EVEN, 0, [near("fixed")] * 2),
        (np.cos, np.pi * np.arange(4), CENTRES, 0, [near("flux", gap=0.5)] * 2),
        (np.sin, ROBIN, EVEN**1.3, 3, [near("fixed", 3), near("flux", 6, 2)]),
    ],
    ids=["fixed", "no flux at cell centres", "Robin on uneven points"],
)
def test_walls_are_found(wave, wavenumbers, x, level, expected, noise):
    model = fit(T, level + noisy(heat(wave, wavenumbers, x), noise), space={"x": x}, names=["u"])
    assert terms(model) == pytest.approx({"u_xx": KAPPA}, rel=0.01)
    assert walls(model) == expected
    new = level + heat(wave, wavenumbers, x, 2, seed=5)
    np.testing.assert_allclose(model.simulate(new[0], T), new, atol=0.01 if noise else 2e-4)


def test_a_channel_is_periodic_along_one_axis_and_keeps_its_walls_when_saved(tmp_path):
    def field(x, y, seed):
        sizes = np.random.default_rng(seed).standard_normal((3, 3, 3, 2)) @ [1, 1j]
        a = 2 * np.pi * np.arange(3)[:, None]
        b = np.pi * np.arange(1, 4)
        modes = sizes * np.exp((-0.01 * (a**2 + b**2) - 0.3j * a) * T[:, None, None, None])
        return np.einsum("trab,ax,by->trxy", modes, np.exp(1j * a * x), np.sin(b[:, None] * y)).real

    space = {"x": np.arange(12) / 12, "y": np.linspace(0, 1, 25)}
    fit(T, field(*space.values(), 0), space=space, names=["u"]).save(tmp_path / "model.ckpt")
    model = load(tmp_path / "model.ckpt")
    assert terms(model) == pytest.approx({"u_x": -0.3, "u_xx": 0.01, "u_yy": 0.01}, rel=1e-3)
    assert "Periodic along x" in model.summary()
    assert "Wall at y = 1: u = 0" in model.summary()
    finer = field(np.arange(16) / 16, np.linspace(0, 1, 40), 1)
    np.testing.assert_allclose(model.simulate(finer[0], T), finer, atol=1e-3)


def test_a_table_of_sensors_is_filled_between_its_measured_walls(fit, refused, tmp_path):
    depths = np.array([0.3, 0.0, 0.1, 0.2, 0.45, 0.6])

    def table(frequencies):
        t = np.arange(160) / 8
        waves = [
            np.exp(1j * w * t[:, None] - np.sqrt(1j * w / KAPPA) * depths) for w in frequencies
        ]
        return pd.DataFrame(10 + sum(waves).real).add_prefix("T_").assign(t=t)

    measured = table([0.5, 1.1])
    measured.loc[60:62, "T_2"] = -9999
    measured.to_csv(tmp_path / "train.csv", index=False)
    columns = ("--data.states", str([*measured.columns[:-1]]), "--data.positions", depths.tolist())
    file = ("--data.path", tmp_path / "train.csv", "--data.time", "t", *columns)
    run = fit("--config", "fnode/file", *file)
    model = load(run.checkpoint)
    assert terms(model) == pytest.approx({"T_xx": KAPPA}, rel=0.01)
    assert [kind for kind, *_ in walls(model)] == ["measured"] * 2
    given = (truth := table([0.8])).copy()
    given.loc[1:, ["T_0", "T_2", "T_3", "T_4"]] = np.nan
    given.to_csv(tmp_path / "new.csv", index=False)
    np.testing.assert_allclose(run.predict(tmp_path / "new.csv"), truth, atol=5e-3)
    with pytest.raises(InputError, match="takes 'T' at x = 0 from the data"):
        model.simulate(np.ones(6), T)
    assert "has 4 entries" in refused("fit", "--config", "fnode/file", *file[:-1], [1, 2, 3, 4])


def test_a_coefficient_that_varies_brings_its_derivative():
    from scipy.linalg import expm

    x = np.arange(33) * 2 * np.pi / 33
    derivative = np.fft.ifft(
        1j * np.fft.fftfreq(33, 1 / 33)[:, None] * np.fft.fft(np.eye(33)), axis=0
    )
    diffusivity = 0.1 + 0.05 * np.sin(x)
    rate = (derivative * diffusivity @ derivative).real
    starts = heat(np.sin, [1, 2, 3], x + 1)[0]
    u = np.stack([starts @ expm(rate * time).T for time in T])
    model = fit(T, u, np.broadcast_to(diffusivity, u.shape), space={"x": x}, names=["u", "D"])
    assert terms(model) == pytest.approx({"D*u_xx": 1, "D_x*u_x": 1}, rel=1e-3)


def cole_hopf(t, x, viscosity):
    """φ and its slope, for  φ_t = viscosity · φ_xx,  as (times, runs, points)."""
    k = np.arange(1, 4)
    sizes = np.random.default_rng(0).uniform(-0.2, 0.2, (5, 3, 2)) @ [1, 1j]
    modes = sizes * np.exp(-viscosity * k**2 * t[:, None, None])
    waves = np.exp(1j * k[:, None] * x)
    return 1 + (modes @ waves).real, (1j * k * modes @ waves).real


def test_snapshots_too_far_apart_for_derivatives_give_burgers():
    t = 1.5 * np.arange(6)
    x = np.arange(64) * 2 * np.pi / 64
    phi, phi_x = cole_hopf(t, x, 0.3)
    model = fit(t, -0.6 * phi_x / phi, space={"x": x}, names=["u"])
    assert terms(model) == pytest.approx({"u_xx": 0.3, "u*u_x": -1}, rel=1e-3)


def test_a_mean_that_was_taken_off_stays_off():
    x = np.arange(64) * 2 * np.pi / 64
    height = np.log(cole_hopf(T, x, 0.3)[0])
    height -= height.mean(-1, keepdims=True)
    model = fit(T, height, space={"x": x}, names=["h"])
    assert terms(model) == pytest.approx({"h_xx": 0.3, "h_x*h_x": 0.3}, rel=1e-3)
    np.testing.assert_allclose(model.simulate(height[0], T), height, atol=1e-5)


def test_a_reaction_that_is_no_polynomial_is_found_as_a_formula():
    from scipy.integrate import solve_ivp

    k = np.pi * np.arange(32)
    waves = np.cos(k[:, None] * CENTRES)
    second = np.linalg.solve(waves, -(k[:, None] ** 2) * waves)
    starts = heat(np.cos, k[:3], CENTRES)[0]

    def rate(_, u):
        return (0.03 * u.reshape(starts.shape) @ second).ravel() + np.sin(2 * u)

    u = solve_ivp(rate, (0, 2), starts.ravel(), t_eval=T, rtol=1e-9, atol=1e-9).y.T
    model = fit(T, u.reshape(len(T), *starts.shape), space={"x": CENTRES}, names=["u"])
    assert model.equation.count("sin") == 1
    np.testing.assert_allclose(sorted(model.fitted.parameters.vector), [0.03, 1, 2], rtol=1e-3)


@pytest.mark.parametrize("boundary", ["periodic", "wall"])
def test_sensitivities_equal_differences_of_whole_roll_outs(boundary):
    u = heat(np.cos, 2 * np.pi * np.arange(3), CENTRES, 3)[:11]
    data = ArrayData(T[:11], u, space={"x": CENTRES}).observed(whole=True)
    domain = domain_of(data, 2, boundary)._replace(modes=(24,))
    if domain.walls:
        ends = (Wall(0, 0, 0, "fixed", 0.3, gap=0.5), Wall(0, 1, 0, "flux", 0.5, 2.0, 0.5))
        domain = domain._replace(walls=ends)
    rate = call("sin", parameter("own") * state(0))
    system = System(("u",), (), ("u",), (rate,), (state(0),), (0.0,), (1.0,), (1.0,), domain=domain)
    first, second = (slope(0, Operator((order,))) for order in (1, 2))
    model = Model(system).with_block("own", Block.of([1.5]))
    model = freed(model.with_terms({Term(0, second): 0.04, Term(0, state(0) * first): 0.0}))
    flow = PartialFlow.of(data, torch.device("cpu"), strict=True)
    starts = data.states[:, 0].numpy()
    slopes = flow.sensitivities(model, starts)[1]
    vector = model.parameters.vector
    for place, move in enumerate(1e-4 * np.eye(len(vector))):
        after, before = (flow.solve(model.with_vector(vector + d), starts) for d in (move, -move))
        expected = (after - before) / 2e-4
        np.testing.assert_allclose(slopes[..., place], expected, atol=2e-3 * abs(expected).max())


def test_the_user_may_say_what_holds():
    u = heat(np.sin, ROBIN, EVEN[1:])
    own = FNODE(boundary="x(fixed=0@0, measured)")
    assert walls(fit(T, u, space={"x": EVEN[1:]}, model=own)) == [
        near("fixed", gap=1),
        near("measured"),
    ]


def test_later_entries_of_a_boundary_overrule_earlier_ones():
    wishes = wishes_of("no-flux; y v(Dirichlet=2, robin@1)", Names(("u", "v"), (), ("x", "y")))
    assert wishes.pop((1, 0, 1)) == Wish("fixed", 2.0)
    assert wishes.pop((1, 1, 1)) == Wish("robin", None, 1.0)
    assert [*wishes.values()] == [Wish("flux", 0.0)] * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boundary": "sticky"}, "is not one of"),
        ({"boundary": "fixed=nan"}, "is not one of"),
        ({"boundary": "z(fixed)"}, "none of the axes"),
        ({"boundary": "periodic, fixed"}, "one wall or two"),
        ({"boundary": "periodic"}, "evenly spaced"),
        ({"boundary": "fixed@0.5"}, "must lie between"),
        ({"order": 4}, "at most 2"),
    ],
)
def test_what_cannot_hold_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fit(T, heat(np.sin, ROBIN, EVEN**2), space={"x": EVEN**2}, model=FNODE(**options))
