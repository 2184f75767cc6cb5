import pytest

from lightning_modules import FNODE, NeuralFDE
from lightning_modules.fields import expressions as e
from lightning_modules.fields.networks import Network, initialised
from lightning_modules.fields.parameters import Block
from lightning_modules.fields.system import NAMED, Model, System, Term


@pytest.fixture(scope="session")
def holding():
    """Gives a module as if its fit had ended with these equations."""

    def make(model, **options):
        module = (NeuralFDE if model.system.orders else FNODE)(**options)
        module.restored = model
        return module

    return make


@pytest.fixture(scope="session")
def plant():
    """Latent states, a sensor, a delay, a dose, a written start, names and two networks.

    a′ = −k a + u(t − lag) + first(b, t),  b′ = a − b³,  y = tanh(b) + second(a) + c u,
    a += dose (1 + a²) / V,  a(0) = c + b / 2.
    """

    def make(networks=True, names=("a", "b", "u", "dose", "y"), degree=3):
        a, b, u, dose = e.state(0), e.state(1), e.control(0), e.control(1)
        k, lag, c, volume = (e.parameter(NAMED, index) for index in range(4))
        scales = ((0.1, -0.2), (0.8, 1.3), (0.7,))
        system = System(names[:2], names[2:4], names[4:], (), (), *scales, degree)
        model = Model(system).with_block(NAMED, Block.of([0.8, 0.37, 0.3, 2.0]))
        model, late = model.with_delay(0, lag)
        push, shown = late - k * a, e.call("tanh", b) + c * u
        if networks:
            first = Network("first", "silu", (2, 3, 1), (0.1, 1.0), (1.5, 2.0), (0.3,))
            second = Network("second", "tanh", (1, 2, 2, 1), (0.2,), (0.9,), (0.2,))
            for network in (first, second):
                values = initialised(network, 0)[1].values + 0.3
                model = model.with_block(network.name, Block.of(values))
            model = model.where(networks=(first, second))
            push += e.net("first", (b, e.TIME), 0)
            shown += e.net("second", (a,), 0)
        return model.where(
            rates=(push, a - b**3),
            outputs=(shown,),
            jumps=(Term(0, dose * (a * a + 1) / volume),),
            starts=(Term(0, c + b / 2),),
            names=("k", "lag", "c", "V"),
        )

    return make
