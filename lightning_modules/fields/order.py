"""The Neural FDE paper's order network."""

import torch
from torch import Tensor, nn

START = 0.99


class Order(nn.Module):
    """A 1-32-1 network with a sigmoid, fed a constant. It gives one α, or one for each state.

    A sigmoid never reaches 1, so an order of exactly 1 is marked in `whole`.
    """

    whole: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(1, 32), nn.Tanh())
        self.output = nn.Linear(32, count)
        self.register_buffer("whole", torch.zeros(count, dtype=torch.bool))
        self.double()
        self.set(torch.full((count,), START, dtype=torch.float64))

    def _logit(self) -> Tensor:
        return self.output(self.hidden(self.output.bias.new_full((1,), START)))

    def forward(self) -> Tensor:
        return torch.where(self.whole, 1.0, self._logit().sigmoid())

    @torch.no_grad()
    def set(self, alpha: Tensor) -> None:
        """Move the output's bias so that the network gives `alpha`."""
        self.whole.copy_(alpha >= 1)
        self.output.bias.add_(torch.where(self.whole, START, alpha).logit() - self._logit())
