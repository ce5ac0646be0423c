"""The binder: holds tensors against a signature, and hands them to compiled code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from math import inf, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stqla.schedule.signature import Port, Role, Signature
from stqla.step.value import DType
from stqla.targets.internals import guard_for

DTYPES: dict[DType, torch.dtype] = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

Arguments = Sequence[Any]
"""A tensor for each port that a program reads. A state may be None, which stands for zeros."""


class Layout(NamedTuple):
    """Which dimensions of the caller's sequences are time and batch. Either may be missing."""

    time: int | None
    batch: int | None

    def extents(self, x: Tensor) -> tuple[int, int]:
        """The steps and the rows of a sequence."""
        time, batch = self
        return 1 if time is None else x.shape[time], 1 if batch is None else x.shape[batch]

    def shape(self, port: Port, signature: Signature, steps: int, batch: int) -> tuple[int, ...]:
        if port.role is Role.WEIGHT:
            return port.shape
        if port.role is Role.KEPT:
            return (signature.footprint.kept_bytes(steps, batch),)
        rows = () if self.batch is None else (batch,)
        if port.role is not Role.SEQUENCE or self.time is None:
            return rows + port.shape
        return (*rows, steps, *port.shape) if self.time else (steps, *rows, *port.shape)

    def enter(self, tensor: Tensor, role: Role = Role.SEQUENCE) -> Tensor:
        """A view of a tensor in this layout as one in the `STANDARD` layout."""
        if role is Role.WEIGHT:
            return tensor
        if role is Role.SEQUENCE and self.time != 0:
            tensor = tensor.unsqueeze(0) if self.time is None else tensor.transpose(0, 1)
        return tensor.unsqueeze(int(role is Role.SEQUENCE)) if self.batch is None else tensor

    def leave(self, tensor: Tensor, role: Role = Role.SEQUENCE) -> Tensor:
        """Undoes `enter`."""
        tensor = tensor.squeeze(int(role is Role.SEQUENCE)) if self.batch is None else tensor
        if role is Role.SEQUENCE and self.time != 0:
            tensor = tensor.squeeze(0) if self.time is None else tensor.transpose(0, 1)
        return tensor

    def enter_all(self, ports: Sequence[Port], tensors: Arguments) -> list[Any]:
        pairs = zip(ports, tensors, strict=True)
        return [None if t is None else self.enter(t, port.role) for port, t in pairs]

    def leave_all(self, ports: Sequence[Port], tensors: Arguments) -> list[Any]:
        pairs = zip(ports, tensors, strict=True)
        return [None if t is None else self.leave(t, port.role) for port, t in pairs]

    def outer(self, role: Role) -> int:
        """How many of a port's dimensions come before its own."""
        has_time = role is Role.SEQUENCE and self.time is not None
        has_batch = role not in (Role.WEIGHT, Role.KEPT) and self.batch is not None
        return has_time + has_batch

    def row_stride(self, tensor: Tensor, role: Role) -> int:
        """The elements from one row to the next, in a state or in the lengths."""
        return 0 if self.batch is None else tensor.stride(self.outer(role) - 1)


class StackedLayout(Layout):
    """A layout in which each state has a first dimension of size 1, as in an `nn.LSTM` with one
    layer. Taking that off and putting it back would cost a short call a third of its time."""

    __hash__ = Layout.__hash__

    def __eq__(self, other: object) -> bool:
        """A call with no state has the same tensors in either layout, but other results."""
        return type(other) is StackedLayout and super().__eq__(other)

    def shape(self, port: Port, signature: Signature, steps: int, batch: int) -> tuple[int, ...]:
        return (1,) * (port.role is Role.STATE) + super().shape(port, signature, steps, batch)

    def enter(self, tensor: Tensor, role: Role = Role.SEQUENCE) -> Tensor:
        return super().enter(tensor[0] if role is Role.STATE else tensor, role)

    def leave(self, tensor: Tensor, role: Role = Role.SEQUENCE) -> Tensor:
        tensor = super().leave(tensor, role)
        # This copies, because users call `detach_` on states and a view refuses that.
        return torch.stack([tensor]) if role is Role.STATE else tensor

    def outer(self, role: Role) -> int:
        return super().outer(role) + (role is Role.STATE)


STANDARD = Layout(time=0, batch=1)


def check(
    signature: Signature,
    tensors: Arguments,
    layout: Layout,
    accepted: Callable[[Port], Collection[torch.dtype]],
    layer: str = "",
) -> None:
    """Raises unless the tensors fit the signature. The first sets the length, batch and device."""
    if len(tensors) != len(signature.reads):
        raise ValueError(f"expected {len(signature.reads)} tensors, but got {len(tensors)}")
    extents, device = layout.extents(tensors[0]), tensors[0].device
    for port, tensor in zip(signature.reads, tensors, strict=True):
        if tensor is not None or port.role is not Role.STATE:
            shape = layout.shape(port, signature, *extents)
            expect(tensor, _name_in_errors(port, layer), shape, accepted(port), device)


def _name_in_errors(port: Port, layer: str) -> str:
    if port.role is Role.WEIGHT:
        return f"{layer}.{port.name}, given the input," if layer else "a weight"
    if port.role is Role.STATE:
        return f"state '{layer}.{port.name}'" if layer else "a state"
    return f"input {port.name}" if port.shape and " " not in port.name else port.name


def expect(
    tensor: object,
    what: str,
    shape: tuple[int, ...],
    dtypes: Collection[torch.dtype],
    device: torch.device,
) -> Tensor:
    """`tensor`, which must be dense, of this shape, in one of `dtypes` and on this device."""
    tensor = expect_shape(tensor, what, shape)
    if tensor.dtype not in dtypes:
        names = " or ".join(dict.fromkeys(map(str, dtypes)))
        raise ValueError(f"expected {what} to have dtype {names}, but got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"expected {what} to be on {device}, but got {tensor.device}")
    return tensor


def expect_shape(tensor: object, what: str, shape: tuple[int, ...]) -> Tensor:
    tensor = expect_dense(tensor, what)
    if tensor.shape != shape:
        raise ValueError(f"expected {what} to have shape {shape}, but got {tuple(tensor.shape)}")
    return tensor


def expect_dense(tensor: object, what: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected {what} to be a tensor, but got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ValueError(f"expected {what} to be a dense tensor, not a sparse or nested one")
    return tensor


def expect_memory(tensor: Tensor, what: str) -> None:
    """A storage can be freed or cut short while its tensors keep their shapes, as FSDP's are."""
    reach = tensor.numel()
    if not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(f"expected {what} to have a storage of {needed} bytes, but it has {held}")


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the values: not in any kind of trace, and not on a GPU."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if traced or type(tensor) is not Tensor or not tensor.is_cpu:
        return False
    return torch.func.debug_unwrap(tensor, recurse=False) is tensor


class Guarded:
    """Remembers the shapes, strides and dtypes of tensors that passed `check`, but keeps no tensor.

    Checking a dozen tensors takes longer than a small step does. Later tensors that it `fits` need
    no check.
    """

    def __init__(self, tensors: Arguments) -> None:
        self._count = len(tensors)
        # The guard takes no None, and no tensor twice, such as a tied weight. So each of those
        # slots is noted here, with None or with the slot of the tensor's first appearance.
        self._unguarded: list[tuple[int, int | None]] = []
        firsts: dict[int, int] = {}
        for slot, tensor in enumerate(tensors):
            first = None if tensor is None else firsts.setdefault(id(tensor), slot)
            if first != slot:
                self._unguarded.append((slot, first))
        self._guarded = [*firsts.values()]
        self._guard = guard_for([tensors[slot] for slot in self._guarded])

    def fits(self, tensors: Arguments) -> bool:
        if len(tensors) != self._count:
            return False
        if self._unguarded:
            for slot, first in self._unguarded:
                if tensors[slot] is not (None if first is None else tensors[first]):
                    return False
            tensors = [tensors[slot] for slot in self._guarded]
        try:
            for tensor in tensors:
                if tensor.is_nested:
                    return False
        except AttributeError:  # It is no tensor.
            return False
        return self._guard(*tensors)


class Call(Guarded, ABC):
    """Compiled code, bound to tensors."""

    def __init__(self, code: Any, tensors: Arguments, layout: Layout, reverse: bool) -> None:
        super().__init__(tensors)
        self._lowest = inf  # A tensor at a lower address is checked for a storage.
        self.code, self.layout, self.reverse = code, layout, reverse
        self.signature: Signature = code.signature
        self.steps, self.batch = layout.extents(tensors[0])
        self.device, ports = tensors[0].device, self.signature.ports
        self.saves = ports[-1].role is Role.KEPT
        self.results = [self.fresh(port) for port in self.signature.writes]
        given = [slot for slot, tensor in enumerate(tensors) if tensor is not None]
        self._unreadable = [slot for slot in given if not self.can_read(slot, tensors[slot])]
        # A missing state is never read, but needs an address: it takes that of its final state.
        absent = (slot for slot, tensor in enumerate(tensors) if tensor is None)
        self.missing = {slot: self.signature.final_slot(ports[slot]) for slot in absent}

    def __call__(self, tensors: Arguments) -> list[Tensor]:
        """A fresh tensor for each port that the program writes."""
        results = self.allocate()
        tensors = [*tensors, *results]
        for slot in self._unreadable:
            expect_memory(tensors[slot], self.signature.reads[slot].name)
            tensors[slot] = self.readable(slot, tensors[slot])
        for slot, final in self.missing.items():
            tensors[slot] = tensors[final]
        self.launch(tensors)
        return results

    @abstractmethod
    def allocate(self) -> list[Tensor]:
        """A tensor for each shape, strides and dtype in `results`."""

    @abstractmethod
    def launch(self, tensors: list[Tensor]) -> None:
        """Runs the code on a tensor for each port."""

    def can_read(self, slot: int, tensor: Tensor) -> bool:
        """Kernels take any strides in time and batch, and nowhere else."""
        port = self.signature.reads[slot]
        if tensor.dtype is not DTYPES[port.dtype]:
            return False
        return tensor.is_contiguous() or tensor[(0,) * self.layout.outer(port.role)].is_contiguous()

    def readable(self, slot: int, tensor: Tensor) -> Tensor:
        """A copy that kernels can read. What repeats over time or batch is not written out."""
        port = self.signature.reads[slot]
        repeats = [stride == 0 for stride in tensor.stride()[: self.layout.outer(port.role)]]
        distinct = tensor[tuple(slice(1 if each else None) for each in repeats)]
        return distinct.to(DTYPES[port.dtype]).contiguous().expand(tensor.shape)

    def starts(self, tensors: list[Tensor]) -> list[int]:
        """The address of each tensor's first element.

        If a tensor's storage was freed, its address is only its offset, which is far below any real
        memory. So storages are checked only when an address is lower than all earlier ones.
        """
        starts = [*map(Tensor.data_ptr, tensors)]
        if min(starts) < self._lowest:
            for port, tensor in zip(self.signature.reads, tensors, strict=False):
                expect_memory(tensor, port.name)
            furthest = max(int(tensor.storage_offset()) * tensor.itemsize for tensor in tensors)
            self._lowest = max(min(starts), furthest + 1)
        return starts

    def first_byte(self, slot: int, tensor: Tensor) -> int:
        """Kernels run in reverse by starting at the last step, with a negative stride."""
        if not (self.reverse and self.signature.ports[slot].role is Role.SEQUENCE):
            return 0
        return (self.steps - 1) * self.strides(tensor)[0] * tensor.itemsize

    def descriptions(self, tensors: list[Tensor], missing: Collection[int]) -> list[int]:
        """What `DESCRIBED_BY` lists, for each port."""
        fields: list[int] = []
        for slot, (port, tensor) in enumerate(zip(self.signature.ports, tensors, strict=True)):
            if port.role is Role.SEQUENCE:
                step, row = self.strides(tensor)
                fields += -step if self.reverse else step, row
            elif port.role in (Role.STATE, Role.LENGTHS):
                fields.append(self.layout.row_stride(tensor, port.role))
                fields += [slot not in missing] * (port.role is Role.STATE)
        return fields

    def strides(self, sequence: Tensor) -> tuple[int, int]:
        """The elements from one step to the next, and from one row to the next."""
        step, row = (0 if dim is None else sequence.stride(dim) for dim in self.layout)
        return step, row

    def fresh(self, port: Port) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        """The shape, strides and dtype of a fresh tensor. Time comes first in its memory."""
        shape = self.layout.shape(port, self.signature, self.steps, self.batch)
        strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
        if port.role is Role.SEQUENCE and self.layout.time:
            strides[:2] = prod(port.shape), self.batch * prod(port.shape)
        return shape, tuple(strides), DTYPES[port.dtype]
