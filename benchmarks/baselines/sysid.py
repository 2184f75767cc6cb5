"""jax-sysid and SysIdentPy, tuned on free runs over a record's end, and fitted again with it.

python sysid.py PEER PLANT.pickle RESULT.pickle

They need older libraries than fieldfit does, so `machines.py` runs this in an environment of their
own. The plant is (y, u, [(history, controls), ...]) at even steps, as lists.
"""

import itertools
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

# From a history and all of the controls to the outputs after that history.
Run = Callable[[np.ndarray, np.ndarray], np.ndarray]
Candidate = Callable[[np.ndarray, np.ndarray], Run]

HELD_OUT = 0.2
# The most samples that settings are compared on, and that the best is then fitted to.
TUNING_SAMPLES, FINAL_SAMPLES = 6000, 20_000
UNITS = 10
MODULES = {"jax-sysid": "jax_sysid.models", "SysIdentPy": "sysidentpy.model_structure_selection"}


def _state_space(order: int, network: bool, y: np.ndarray, u: np.ndarray) -> Run:
    """A linear model, and from that the residual network of the package's own examples."""
    import jax.numpy as jnp
    from jax_sysid.models import LinearModel, Model

    def trained(model: Model, adam: int) -> Model:
        model.loss(rho_x0=1e-4, rho_th=1e-3 / len(y))
        model.optimization(adam_epochs=adam, lbfgs_epochs=1000, iprint=-1)
        model.fit(y, u)
        return model

    def change(x, u, params):
        a, b, _, _, inner, bias, outer, *_ = params
        return a @ x + b @ u + outer @ jnp.tanh(inner @ jnp.append(x, u) + bias)

    def output(x, u, params):
        _, _, c, d, *_, inner, bias, outer, offset = params
        return c @ x + d @ u + outer @ jnp.tanh(inner @ x + bias) + offset

    np.random.seed(0)
    outputs, controls = y.shape[1], u.shape[1]
    model = trained(LinearModel(order, outputs, controls, feedthrough=True), 0)
    if network:
        a, b, c, d = map(np.asarray, model.ssdata())
        size = np.asarray(model.predict(model.x0, u)[1]).std(0)
        linear = [a * size / size[:, None], b / size[:, None], c * size, d]
        layers = [
            part
            for inputs, results in ((order + controls, order), (order, outputs))
            for part in (
                np.random.normal(0, 0.5 / inputs**0.5, (UNITS, inputs)),
                np.random.normal(0, 0.5, UNITS),
                np.zeros((results, UNITS)),
            )
        ]
        start = np.asarray(model.x0) / size
        model = Model(order, outputs, controls, state_fcn=change, output_fcn=output)
        model.init(params=[*linear, *layers, np.zeros(outputs)], x0=start)
        trained(model, 1000)

    def run(history: np.ndarray, u: np.ndarray) -> np.ndarray:
        start = model.learn_x0(u[: len(history)], history, verbosity=False)
        return np.asarray(model.predict(start, u)[0])[len(history) :]

    return run


def _narx(lags: int, degree: int, terms: int, y: np.ndarray, u: np.ndarray) -> Run:
    """For each output, a polynomial whose terms forward orthogonal regression picks."""
    from sysidentpy.basis_function import Polynomial
    from sysidentpy.model_structure_selection import FROLS
    from sysidentpy.parameter_estimation import LeastSquares

    controls = u.shape[1]
    models = [
        FROLS(
            ylag=lags,
            xlag=lags if controls == 1 else [[*range(1, lags + 1)]] * controls,
            order_selection=False,
            n_terms=min(terms, 1 + lags * (1 + controls)) if degree == 1 else terms,
            estimator=LeastSquares(),
            basis_function=Polynomial(degree=degree),
        ).fit(X=_early(u), y=column[:, None])
        for column in y.T
    ]

    def run(history: np.ndarray, u: np.ndarray) -> np.ndarray:
        past = np.pad(history, [(lags, 0), (0, 0)], "edge")[-lags:]
        drive = np.pad(_early(u), [(lags, 0), (0, 0)], "edge")[len(history) :]
        pairs = zip(models, past.T, strict=True)
        return np.hstack([model.predict(X=drive, y=own[:, None]) for model, own in pairs])[lags:]

    return run


def _early(u: np.ndarray) -> np.ndarray:
    """Its lags begin at 1, so this gives it the present control too."""
    return np.vstack([u[1:], u[-1:]])


def candidates(peer: str) -> Iterator[Candidate]:
    if peer == "jax-sysid":
        for network, order in itertools.product((False, True), (2, 4, 6, 10)):
            yield partial(_state_space, order, network)
        return
    for lags in (2, 3, 5, 10, 20):
        yield partial(_narx, lags, 1, 60)
    for (lags, degree), terms in itertools.product(
        ((3, 2), (3, 3), (5, 2), (5, 3), (10, 2), (10, 3)), (8, 16, 25)
    ):
        yield partial(_narx, lags, degree, terms)


@np.errstate(all="ignore")
def main(peer: str, source: str, target: str) -> None:
    """Writes the seconds in all, those of the last fit alone, the setting, and each test's run."""
    *record, tests = pickle.loads(Path(source).read_bytes())
    y, u = map(np.array, record)
    (centre, spread), (level, size) = ((x.mean(0), x.std(0)) for x in (y, u))
    y, u = (y - centre) / spread, (u - level) / size
    y, u = y[-FINAL_SAMPLES:], u[-FINAL_SAMPLES:]
    few = min(len(y), TUNING_SAMPLES)
    cut = len(y) - int(few * HELD_OUT)
    known, history = slice(len(y) - few, cut), len(tests[0][0])

    def error(run: Run, first: int) -> float:
        path = run(y[first - history : first], u[first - history :])
        return np.nan_to_num(np.square(path - y[first:]).mean(), nan=np.inf)

    import_module(MODULES[peer])  # before the clock starts
    begin = time.perf_counter()
    runs = {candidate: candidate(y[known], u[known]) for candidate in candidates(peer)}
    best = min(runs, key=lambda candidate: error(runs[candidate], cut))
    tuned = time.perf_counter()
    run = min(best(y, u), runs[best], key=lambda run: error(run, history))  # a fit may stall
    end = time.perf_counter()
    paths = [run((past - centre) / spread, (drive - level) / size) for past, drive in tests]
    paths = [(centre + spread * path).tolist() for path in paths]
    Path(target).write_bytes(pickle.dumps((end - begin, end - tuned, best.args, paths)))


if __name__ == "__main__":
    main(*sys.argv[1:])
