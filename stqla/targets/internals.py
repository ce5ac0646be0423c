"""Private names of PyTorch's. Each has a stand-in, so that losing it costs only speed."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_compiling
from torch.jit import is_tracing


def _find(name: str, stand_in: Any) -> Any:
    try:
        return attrgetter(name)(torch._C)
    except AttributeError:
        return stand_in


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


def _reinterpret(memory: Tensor, shape: Sequence[int], strides: Sequence[int], skip: int) -> Tensor:
    return memory.detach().as_strided(shape, strides, int(memory.storage_offset()) + skip)


# A view that autograd knows nothing of, from that many elements past a tensor's first.
reinterpret = _find("_dynamo.guards._reinterpret_tensor", _reinterpret)
current_stream = _find(
    "_cuda_getCurrentRawStream", lambda n: torch.cuda.current_stream(n).cuda_stream
)
empty_strided_cpu = _find("_dynamo.guards._empty_strided_cpu", _empty_strided)
# In doubt, a call takes the reference under a transform, and the dispatcher under a mode.
transforms_may_be_active = _find("_are_functorch_transforms_active", lambda: True)
modes_may_be_active = _find("_len_torch_dispatch_stack", lambda: True)
_has_global_hooks = getattr(torch.nn.modules.module, "_has_any_global_hook", lambda: True)
_module_call = torch.nn.Module.__call__  # Some tracers replace it for a while.
_TensorGuards = _find("_dynamo.guards.TensorGuards", None)
_is_included = _find("_dispatch_tls_is_dispatch_key_included", lambda key: True)


def early_modes_may_be_active() -> bool:
    """Whether there is a mode that acts before autograd. `modes_may_be_active` misses those, but a
    guard sees them."""
    return _is_included("PreDispatch")


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors have these types, shapes, strides, dtypes and devices.

    It also fails if it gets a tensor twice, and under other transforms or tracers than there are
    now. It does not see dispatch modes. It must never get a nested tensor, or the process aborts.
    """
    try:
        return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except TypeError:
        return lambda *tensors: False


def may_be_watched(module: torch.nn.Module) -> bool:
    """Whether a call of the module may do more than run its `forward`, as for a hook or a tracer.

    If not, it is quicker to call `forward` directly.
    """
    if is_compiling() or is_tracing() or type(module).__call__ is not _module_call:
        return True
    if getattr(profiler, "_is_profiler_enabled", True):  # It names the modules that are called.
        return True
    own = vars(module)
    try:
        forward = own["_forward_pre_hooks"] or own["_forward_hooks"]
        backward = own["_backward_pre_hooks"] or own["_backward_hooks"]
    except KeyError:
        return True
    return bool(forward or backward or own.get("_compiled_call_impl") or _has_global_hooks())


def has_tangents(tensors: Sequence[Tensor | None]) -> bool:
    """Whether forward-mode differentiation is, or may be, at work on the tensors."""
    if (level := getattr(forward_ad, "_current_level", None)) is not None:
        return level >= 0
    return any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
