"""SOAP (Vyas et al., 2024, arXiv:2409.11321): AdamW in the eigenbasis of each matrix's gradient.

Adam scales each entry alone, which does little when a matrix's inputs are correlated, as those of
a small recurrent layer are. SOAP first rotates the rows and the columns to remove that correlation.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

PERIOD = 20  # steps from one eigenbasis to the next
LONGEST_SIDE = 1024  # A longer side, such as a vocabulary of words, costs too much to rotate.
EPSILON = 1e-8  # added to Adam's denominator


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[Any], lr: float, betas: tuple[float, float]) -> None:
        """A group with `rotate=False` gets plain AdamW, whatever its parameters' shapes."""
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": 0.0, "rotate": True})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    if not state:
                        state.update(_fresh_state(parameter.grad, group["rotate"]))
                    direction = _direction(parameter.grad, state, *group["betas"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction, alpha=group["lr"])


def _direction(gradient: Tensor, state: dict[str, Any], beta1: float, beta2: float) -> Tensor:
    """Adam's direction. Its two averages are kept in the rotated coordinates."""
    for side, covariance in state["covariances"].items():
        rows = gradient.movedim(side, 0)
        covariance.addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
    if state["step"] % PERIOD == 0:
        _renew_bases(state)
    state["step"] += 1
    for side, basis in state["bases"].items():
        gradient = _apply(basis.T, gradient, side)
    mean = state["mean"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
    direction = mean / (square.sqrt() + EPSILON)
    for side, basis in state["bases"].items():
        direction = _apply(basis, direction, side)
    return direction


def _fresh_state(like: Tensor, rotate: bool) -> dict[str, Any]:
    lengths = like.shape if rotate and like.ndim == 2 else ()
    sides = {side: n for side, n in enumerate(lengths) if n <= LONGEST_SIDE}
    return {
        "step": 0,
        "mean": torch.zeros_like(like),
        "square": torch.zeros_like(like),
        "covariances": {side: like.new_zeros(n, n) for side, n in sides.items()},
        "bases": {side: torch.eye(n).to(like) for side, n in sides.items()},
    }


def _renew_bases(state: dict[str, Any]) -> None:
    for side, covariance in state["covariances"].items():
        if covariance.isfinite().all():  # `eigh` would raise on a run that has diverged.
            basis = torch.linalg.eigh(covariance.double()).eigenvectors.to(covariance.dtype)
            change = basis.T @ state["bases"][side]
            state["mean"] = _apply(change, state["mean"], side)
            state["square"] = _apply(change.square(), state["square"], side)
            state["bases"][side] = basis.contiguous()


def _apply(matrix: Tensor, to: Tensor, side: int) -> Tensor:
    return matrix @ to if side == 0 else to @ matrix.T
