"""Runs Triton kernels in Triton's interpreter, which is made to round as tensor cores do."""

from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from stqla.targets.triton import jit
from tests.cuda.driver import Driver
from tests.cuda.host import require

TF32_BITS = np.uint32(0xFFFFE000)


def require_triton():
    require(find_spec("triton"), "triton")


def _widened(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _narrowed(data):
    rounded = torch.from_numpy(np.array(data)).bfloat16()
    return rounded.view(torch.uint16).numpy()


def _truncated(data):
    """Tensor cores ignore the low bits of a float32."""
    return (np.ascontiguousarray(data).view(np.uint32) & TF32_BITS).view(np.float32)


def _nearest(data):
    rounded = (np.ascontiguousarray(data).view(np.uint32) + np.uint32(0x1000)).view(np.float32)
    return np.where(np.isfinite(data), _truncated(rounded), data)


def _product(a, b, precision):
    if a.dtype == np.uint16:
        return _widened(a) @ _widened(b)
    if a.dtype == np.float16:
        return a.astype(np.float32) @ b.astype(np.float32)
    if precision == "TF32":
        return _truncated(a) @ _truncated(b)
    assert precision == "TF32x3"
    high_a, high_b = _nearest(a), _nearest(b)
    return _truncated(a - high_a) @ high_b + high_a @ _truncated(b - high_b) + high_a @ high_b


class Races:
    """Watches one launch. The interpreter runs a block at a time, and all its threads as one."""

    def __init__(self):
        self.block = None
        # The addresses that were read and written: by earlier blocks, by this one, and by this one
        # since its last barrier.
        self.others, self.own, self.unordered = ((set(), set()) for _ in range(3))

    def barrier(self):
        self.unordered = set(), set()

    def access(self, block, addresses, writes):
        if block != self.block:
            self.others = tuple(a | b for a, b in zip(self.others, self.own, strict=True))
            self.block, self.own, self.unordered = block, (set(), set()), (set(), set())
        for (read, written), fault in (self.others, "blocks race"), (self.unordered, "no barrier"):
            assert written.isdisjoint(addresses), fault
            assert not writes or read.isdisjoint(addresses), fault
        self.own[writes].update(addresses)
        self.unordered[writes].update(addresses)


@contextmanager
def interpreting(memory=None, ordered=False):
    """Within this, stqla's Triton kernels run on the host. Yields the names of those launched.

    `memory()` lists the address and the size of all that they may touch. If they are to be
    `ordered`, no access may depend on the order in which blocks or threads run.
    """
    require_triton()
    import triton
    import triton.language as tl
    from triton.runtime import interpreter

    Handle, builder, launched = interpreter.TensorHandle, interpreter.InterpreterBuilder, []
    cast, load, store = builder.cast_impl, builder.create_masked_load, builder.create_masked_store
    # Its checks for overflow would take most of the time.
    unchecked, bounds = interpreter.InterpreterOptions(sanitize_overflow=False), []
    races = [Races()]

    class Libdevice:
        """The interpreter has none. PyTorch has its functions, all but one by the same name."""

        def __getattr__(self, name):
            def function(*tiles):
                args = (torch.from_numpy(np.array(tile.handle.data)) for tile in tiles)
                result = getattr(torch, {"rint": "round"}.get(name, name))(*args).numpy()
                kind = tl.block_type(tl.float32, [*result.shape]) if result.ndim > 1 else tl.float32
                return tl.tensor(Handle(result, tl.float32), kind)

            return function

    def generic_reduce(self, tensors):
        """The interpreter's own takes one entry at a time."""
        rest = np.moveaxis(tensors[0].handle.data, self.axis, 0)
        while len(rest) > 1:
            halves = (self.to_tensor(half, tl.float32) for half in np.split(rest, 2))
            rest = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(np.moveaxis(rest, 0, self.axis), tl.float32)]

    def cast_impl(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            source = Handle(_widened(source.data), tl.float32)
        if target.scalar == tl.bfloat16:
            return Handle(_narrowed(source.data.astype(np.float32)), tl.bfloat16)
        return cast(self, source, target)

    def create_dot(self, a, b, total, precision, _):
        return Handle(_product(a.data, b.data, precision.name) + total.data, tl.float32)

    def create_fdiv(self, a, b):
        """A device multiplies by the rounded reciprocal, unless it is asked to be exact."""
        fraction, exponent = np.frexp(b.data)
        quotient = np.ldexp(a.data.astype(np.float64) * (1 / fraction), -exponent)
        return Handle(quotient.astype(np.float32), tl.float32)

    def generic_scan(self, tensors):
        """The interpreter's own combines one entry after another. A GPU builds a tree."""
        arrays, reach = [np.moveaxis(t.handle.data, self.axis, 0).copy() for t in tensors], 1
        while reach < len(arrays[0]):
            pairs = *(a[:-reach] for a in arrays), *(a[reach:] for a in arrays)
            for array, new in zip(arrays, self.combine_fn.fn(*pairs), strict=True):
                array[reach:] = new
            reach *= 2
        return [self.to_tensor(np.moveaxis(a, 0, self.axis), tl.float32) for a in arrays]

    def checked(self, pointers, mask, writes):
        """The mask as flags. The interpreter gives a comparison of scalars their own dtype."""
        mask = Handle(mask.data.astype(bool), tl.int1)
        touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if memory and touched.size:
            low, high = touched.min(), touched.max()
            assert any(start <= low and high < start + size for start, size in bounds), "strays"
        if ordered:
            races[0].access(self.grid_idx, touched.tolist(), writes)
        return mask

    def masked_load(self, pointers, mask, *rest):
        return load(self, pointers, checked(self, pointers, mask, False), *rest)

    def masked_store(self, pointers, value, mask, *rest):
        return store(self, pointers, value, checked(self, pointers, mask, True), *rest)

    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        """Its own `__index__` does what NumPy 2.4 refuses."""
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def argument(number, parameter):
        assert number % parameter.multiple == 0
        kind = tl.str_to_ty(parameter.type, None)
        dtype = {"i32": np.int32, "i64": np.int64}.get(parameter.type, np.uint64)
        return tl.tensor(Handle(np.array([number], dtype), kind), kind)

    class Compiled:
        """The stand-in driver loads and runs it."""

        def __init__(self, text, name, parameters, precision, setting, _):
            with patch.object(triton, "jit", interpreter.InterpretedFunction):
                names = jit.functions.__wrapped__(f"{jit.PRELUDE}\n{text}")
            self.function, names["libdevice"] = names[name], Libdevice()
            self.name, self.parameters, self.precision = name, parameters, precision
            self.metadata, self.asm = Driver.current.interpreted(self, setting.warps)

        def run(self, grid, numbers, stream):
            launched.append(SimpleNamespace(name=self.name, stream=stream))
            bounds[:], races[0] = memory() if memory else (), Races()
            with np.errstate(all="ignore"), ExitStack() as stack:
                stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
                self.function[grid](*map(argument, numbers, self.parameters), self.precision)

    with ExitStack() as stack:
        for owner, name, value in [
            (builder, "cast_impl", cast_impl),
            (builder, "create_barrier", lambda _: races[0].barrier()),
            (builder, "create_dot", create_dot),
            (builder, "create_fdiv", create_fdiv),
            (builder, "create_masked_load", masked_load),
            (builder, "create_masked_store", masked_store),
            (interpreter, "_patch_lang_tensor", patch_tensor),
            (interpreter.interpreter_builder, "options", unchecked),
            (interpreter.ReduceOps, "generic_reduce", generic_reduce),
            (interpreter.ScanOps, "generic_scan", generic_scan),
            # Its own calls would leave the language patched, and unfit for the compiler.
            (interpreter.InterpretedFunction, "__call__", lambda f, *a, **k: f.rewrite()(*a, **k)),
            (triton.JITFunction, "__call__", lambda f, *a, **options: f.fn(*a, **options)),
            (jit, "compile_for", Compiled),
            (jit, "spilled_bytes", lambda _: 0),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield launched


def kernels_run(device, request, ordered=False):
    """A fixture's body. Yields the Triton kernels that the host has run."""
    if device == "cuda":
        yield None
        return
    driver = request.getfixturevalue("driver")
    driver.has_triton = driver.hurried = True

    def live():
        return [(each.data_ptr(), each.nbytes()) for each in driver.storages.values()]

    with interpreting(live, ordered=ordered) as names:
        yield names
