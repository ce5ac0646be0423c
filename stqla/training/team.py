"""The processes that train together: those that `torchrun` started, or this one alone."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader prints and uses the run's folder, so the machines need no shared disk."""
        return self.rank == 0

    def share_of(self, rows: int) -> slice:
        if rows % self.size:
            raise ValueError(f"--batch {rows} does not divide among {self.size} processes")
        return slice(rows * self.rank // self.size, rows * (self.rank + 1) // self.size)

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.size == 1:
            return model
        # A parameter in a cell's `init` is used only by a window that starts afresh.
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def add_up(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(sums)
        return sums.tolist()

    def join_rows(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The whole batch's state, from each process's share."""
        shares = [{key: value.cpu() for key, value in state.items()}] * self.size
        if self.size > 1:
            dist.all_gather_object(shares, shares[0])
        return {key: torch.cat([share[key] for share in shares]) for key in state}

    def on_leader(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run `work` on the leader. Every process gets its result, or raises its error."""
        if self.size == 1:
            return work(*arguments)
        answer: list[Any] = [None]
        if self.leads:
            try:
                answer = [work(*arguments)]
            except (OSError, ValueError) as error:
                answer = [error]
        dist.broadcast_object_list(answer)
        if isinstance(answer[0], Exception):
            raise answer[0]
        return answer[0]


def choose_device(name: str | None) -> torch.device:
    """The named device. The default is CUDA where there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be cpu, cuda or cuda:N, not {name}")
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"cannot use cuda:{index}: PyTorch sees {count} CUDA devices")
    return torch.device("cuda", index)


@contextmanager
def assemble(device_name: str | None = None) -> Iterator[Team]:
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield Team(device)
        return
    with ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
            # A model that is not yet collected can keep the group's threads alive,
            # and they may abort Python's exit.
            stack.callback(gc.collect)
        yield Team(device, dist.get_rank(), dist.get_world_size())
