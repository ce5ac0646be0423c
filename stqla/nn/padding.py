"""Rows of unequal length: `lengths` and `PackedSequence`."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from stqla.targets.binder import Layout, expect, is_readable
from stqla.targets.internals import transforms_may_be_active

Lengths = Tensor | Sequence[int] | int
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def checked_lengths(lengths: Lengths, x: Tensor, layout: Layout) -> Tensor:
    """The lengths as 64-bit integers on the device of `x`."""
    time, batch = layout.extents(x)
    if not isinstance(lengths, Tensor):
        # An empty list has no dtype of its own.
        lengths = torch.tensor(lengths, dtype=None if batch else torch.int64, device="cpu")
    expect(lengths, "lengths", () if layout.batch is None else (batch,), _INTEGERS, lengths.device)
    if is_readable(lengths):
        listed: Any = [lengths.item()] if layout.batch is None else lengths.tolist()
        for length in min(listed, default=0), max(listed, default=0):
            if not 0 <= length <= time:
                raise ValueError(f"expected lengths from 0 to {time}, but got {length}")
    return _send(lengths.long(), x.device)


def reversed_resets(reset: Tensor, lengths: Tensor | None, layout: Layout) -> Tensor:
    """Walking backwards, a sequence starts at the step before the one where the next starts."""
    reset = layout.enter(reset)
    if lengths is not None:
        reset = reset & (torch.arange(reset.shape[0], device=reset.device).unsqueeze(1) < lengths)
    return layout.leave(torch.cat([reset, reset.new_zeros(1, reset.shape[1])])[1:])


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned would wait for the GPU."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda" and not torch.compiler.is_compiling():
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Packing:
    """Turns a `PackedSequence` into a padded tensor whose rows are not sorted, and back."""

    def __init__(self, packed: PackedSequence) -> None:
        self.like, device = packed, packed.data.device
        self.shape = (len(packed.batch_sizes), int(packed.batch_sizes[0]))
        present = torch.arange(self.shape[1], device="cpu") < packed.batch_sizes.unsqueeze(1)
        steps, rows = _send(present.nonzero(), device).unbind(1)
        self.lengths = _send(present.sum(0), device)
        if packed.sorted_indices is not None and packed.unsorted_indices is not None:
            rows = packed.sorted_indices.index_select(0, rows)
            self.lengths = self.lengths.index_select(0, packed.unsorted_indices)
        # With one index for the step and the row, copies are about three times as quick.
        self.where = rows.add(steps, alpha=self.shape[1])

    def pad(self, packed: object) -> Tensor:
        if not isinstance(packed, PackedSequence):
            raise TypeError("expected every input to be a PackedSequence, as the first one is")
        packing = self if packed is self.like else Packing(packed)
        if packing is not self and not torch.equal(packing.lengths, self.lengths):
            raise ValueError("expected every PackedSequence to have the first one's lengths")
        data, features = packed.data, packed.data.shape[1:]
        padded = data.new_zeros(prod(self.shape), *features)
        # Both are in place, because autocast would refuse data in the other half precision.
        if transforms_may_be_active():  # `vmap` has no rule for the quicker one.
            padded.index_put_((packing.where,), data)
        else:
            padded.index_copy_(0, packing.where, data)
        return padded.view(*self.shape, *features)

    def pack(self, padded: Tensor) -> PackedSequence:
        return PackedSequence(padded.flatten(0, 1).index_select(0, self.where), *self.like[1:])


class TracedPacking(Packing):
    """The same by PyTorch's own functions, with which a trace holds no number of steps or rows.
    The tracing exporter to ONNX cancels each against its caller's."""

    def __init__(self, packed: PackedSequence) -> None:
        self.like, self.lengths = packed, pad_packed_sequence(packed)[1].to(packed.data.device)

    def pad(self, packed: Any) -> Tensor:
        return pad_packed_sequence(packed)[0]

    def pack(self, padded: Tensor) -> PackedSequence:
        lengths = self.lengths
        if (order := self.like.sorted_indices) is not None:
            padded, lengths = padded.index_select(1, order), lengths.index_select(0, order)
        return PackedSequence(*pack_padded_sequence(padded, lengths.cpu())[:2], *self.like[2:])
