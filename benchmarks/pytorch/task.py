"""Modules that map a batch to what Keras would log for it. The first figure is the loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    surprise = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-surprise).exp()).square() * surprise).mean()


class Classifying(nn.Module):
    """Gives the loss and the accuracy of a network whose logits lie along axis 1."""

    def __init__(
        self,
        network: nn.Module,
        loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy,
    ) -> None:
        super().__init__()
        self.network, self.loss = network, loss

    def forward(self, x: Any, y: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(x)
        labels = y.long().view(-1, *logits.shape[2:])
        return self.loss(logits, labels), (logits.argmax(1) == labels).float().mean()
