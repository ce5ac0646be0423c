"""Holds the language's functions against PyTorch's, in values and gradients, on any device."""

import re
from functools import cache
from itertools import product
from math import inf, nan

import torch
import torch.nn.functional as F

import stqla
from tests.kernels.harness import Subject

WIDTH = 37  # It leaves some lanes empty, on every target.
EDGES = [0.0, -0.0, 0.3, -0.7, 0.5, -0.5, 1, -1, 1.5, 2, -2.5, 3, -20, 1e4, -1e9, inf, -inf, nan]

# These involve no rounding, so their values are PyTorch's to the bit.
EXACT = {
    "clamp(a, b, c)": torch.clamp,
    "a % b": torch.remainder,
    "sign(a)": torch.sign,
    "floor(a)": torch.floor,
    "ceil(a)": torch.ceil,
    "round(a)": torch.round,
    "leaky_relu(a)": F.leaky_relu,
    "leaky_relu(a, negative_slope=-2)": lambda a: F.leaky_relu(a, -2),
}
COORDINATEWISE = EXACT | {
    "tan(a)": torch.tan,
    "atan(a)": torch.atan,
    "erf(a)": torch.erf,
    "rsqrt(a)": torch.rsqrt,
    "logsigmoid(a)": F.logsigmoid,
    "elu(a)": F.elu,
    "elu(a, alpha=0.3)": lambda a: F.elu(a, 0.3),
    "gelu_tanh(a)": lambda a: F.gelu(a, approximate="tanh"),
}
OVER_AN_AXIS = {
    "amax(a, {})": torch.amax,
    "amin(a, {})": torch.amin,
    "logsumexp(a, {})": torch.logsumexp,
    "cumsum(a, {})": torch.cumsum,
    "softmax(a, {})": torch.softmax,
    "normalize(a, {})": lambda a, dim: F.normalize(a, dim=dim),
    "normalize(a, {}, eps=2)": lambda a, dim: F.normalize(a, dim=dim, eps=2),
}
# The size, whether each lane has a matrix of its own, and whether it has a right side of its own.
SYSTEMS = [
    (1, True, True, torch.float32),
    (2, False, False, torch.float64),
    (3, True, False, torch.float64),
    (4, False, True, torch.float32),
    (5, True, True, torch.float64),
    (17, False, True, torch.float64),
    (64, True, True, torch.float32),
    (64, False, False, torch.float64),
]
# The ordered operations on a loop, where they read states and are replayed.
LOOP = """cell C(x) -> y
    size N = 3
    size M = N
    param Wk: X -> N
    param Wv: X -> (H, N)
    param Wz: X -> M
    S: (N, M) = 0.5 * S[t-1] + 0.2 * outer(tanh(Wk @ x), softmax(Wz @ x)) + 1.5 * identity
    v: (H, N) = 0.25 * cumsum(v[t-1], N) + Wv @ x + reshape(u[t-1], M -> N) / 4
    u: (H, M) = solve(S, v, N -> M)
    y = amax(u, M) + logdet(S, N, M) * cumsum(logsumexp(v, N)) / H"""


def run(subject, inputs, device):
    """The outputs for one step. Each tensor starts with the batch."""
    return [y[0].cpu() for y in subject([x.to(device).flatten(1)[None] for x in inputs])]


def side_by_side(calls, inputs, outputs, sizes=""):
    """A cell that makes each call on inputs of its own, so that their gradients stay apart."""
    ports, lines = [], []
    for i, call in enumerate(calls):
        ports += [f"{name}{i}: {inputs}" for name in re.findall(r"\b[abc]\b", call)]
        lines.append(f"y{i} = " + re.sub(r"\b([abc])\b", rf"\g<1>{i}", call))
    results = [f"y{i}: {axes}" for i, axes in enumerate(outputs)]
    header = f"cell F({', '.join(ports)}) -> {', '.join(results)}"
    return stqla.parse("\n".join([header, sizes, *lines]))


def assert_near(got, expected, what, units=8):
    eps = torch.finfo(got.dtype).eps
    options = {"rtol": units * eps, "atol": units * eps, "msg": lambda text: f"{what}: {text}"}
    torch.testing.assert_close(got, expected.to(got.dtype), equal_nan=True, **options)


def gradients(outputs, inputs, seeds):
    pairs = [(y, seed.to(y)) for y, seed in zip(outputs, seeds, strict=True) if y.requires_grad]
    ys, gs = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, inputs, gs, materialize_grads=True, retain_graph=True)


def check_coordinatewise(dtype, device="cpu"):
    """Every function meets every combination of the edge values."""
    grid = torch.tensor(list(product(EDGES, repeat=3)), dtype=dtype).T.flip(0)
    grid = F.pad(grid, (0, -grid.shape[1] % WIDTH), value=1).view(3, -1, WIDTH)
    arguments = {
        call: [
            grid[i].clone().requires_grad_() for i, _ in enumerate(re.findall(r"\b[abc]\b", call))
        ]
        for call in COORDINATEWISE
    }
    cell = side_by_side(COORDINATEWISE, "H", "H" * len(COORDINATEWISE))
    inputs = [x for each in arguments.values() for x in each]
    outputs, seed = run(Subject(cell, WIDTH, WIDTH), inputs, device), torch.rand_like(grid[0]) + 0.5
    found = iter(gradients(outputs, inputs, [seed] * len(outputs)))
    for (call, args), got in zip(arguments.items(), outputs, strict=True):
        expected = COORDINATEWISE[call](*args)
        assert_near(got, expected, call, units=0 if call in EXACT else 8)
        # Between zeros of two signs, PyTorch's own `clamp` chooses by processor.
        zeros = (expected == 0) & (not call.startswith(("clamp", "gelu", "logsigmoid")))
        assert torch.equal(got[zeros].signbit(), expected[zeros].signbit()), call
        # Where the value is NaN, PyTorch's gradient depends on whether a vector's lanes are full.
        defined = ~expected.isnan()
        for wanted in gradients([expected], args, [seed]):
            assert_near(next(found)[defined], wanted[defined], f"the gradient of {call}")


def check_surrogate(dtype, device="cpu"):
    cell = stqla.parse("cell F(a: H, b: H) -> y\n y = surrogate(a, 3 * b)")
    a, b = torch.tensor(list(product(EDGES, repeat=2)), dtype=dtype).T.reshape(2, -1, len(EDGES))
    inputs, seed = [a.requires_grad_(), b.requires_grad_()], torch.randn_like(a)
    [y] = run(Subject(cell, len(EDGES), len(EDGES)), inputs, device)
    assert_near(y, a, "the value", units=0)
    assert torch.equal(y[a == 0].signbit(), a[a == 0].signbit())
    hard, soft = gradients([y], inputs, [seed])
    assert not hard.any()
    assert torch.equal(soft, 3 * seed)


def awkward_rows(dtype):
    """Each is (3, WIDTH), and is as awkward along one axis as along the other."""
    plain = torch.randn(3, WIDTH, dtype=dtype)
    rows = [plain, plain.round(), plain * 0, plain * 1e-14, plain * 300, plain.abs() * -inf]
    for special in (inf, -inf, nan):
        rows.append(plain.clone())
        rows[-1][1, -2:] = special
    return torch.stack(rows)


def check_over_an_axis(dtype, device="cpu"):
    """One of the axes lies along the lanes, and the other does not."""
    cases = {
        text.format(axis): (function, dim)
        for text, function in OVER_AN_AXIS.items()
        for dim, axis in enumerate("GH", 1)
    }
    inputs = [awkward_rows(dtype).requires_grad_() for _ in cases]
    expected = [f(x.double(), dim) for x, (f, dim) in zip(inputs, cases.values(), strict=True)]
    axes = [{(3, WIDTH): "(G, H)", (3,): "G", (WIDTH,): "H"}[y.shape[1:]] for y in expected]
    cell = side_by_side(cases, "(G, H)", axes, "size G = 3")
    outputs = run(Subject(cell, 3 * WIDTH, WIDTH), inputs, device)
    outputs = [got.view_as(y) for got, y in zip(outputs, expected, strict=True)]
    seeds = [torch.randn_like(y) for y in outputs]
    both = gradients(outputs, inputs, seeds), gradients(expected, inputs, seeds)
    for call, *tensors in zip(cases, outputs, expected, *both, strict=True):
        for i, (y, exact, gradient, wanted) in enumerate(zip(*tensors, strict=True)):
            for got, right in ((y, exact), (gradient, wanted)):
                scale = right.nan_to_num(0, 0, 0).abs().max().clamp(min=1).to(dtype)
                assert_near(got / scale, right / scale, f"{call} of row {i}", units=32)


@cache
def systems(size, matrices, sides):
    """`matrices` and `sides` say whether S and b also have the axis H."""
    inputs = f"S: ({'H, ' * matrices}N, M), b: ({'H, ' * sides}N, K)"
    outputs = f"x: ({'H, ' * (matrices or sides)}M, K), d: {'H' if matrices else 'scalar'}"
    return stqla.parse(f"""cell F({inputs}) -> {outputs}
        size N = {size}
        size M = N
        size K = 2
        x = solve(S, b, N -> M)
        d = logdet(S, N, M)""")


def needing_pivots(*shape, dtype):
    """Well conditioned matrices, each with its rows in an order of its own, and many zeros."""
    size = shape[-1]
    noise = torch.randn(shape, dtype=dtype) * (torch.rand(shape) < 0.5) / (4 * size**0.5)
    order = torch.rand(shape[:-1]).argsort(-1)
    return F.one_hot(order, size) * 1.5 * torch.randn(shape).sign() + noise


def solved(S, b, matrices, sides, device):
    subject = Subject(systems(S.shape[-1], matrices, sides), S[0].numel(), WIDTH)
    x, d = run(subject, [S, b], device)
    return x.view(len(S), -1, *b.shape[-2:]), d


def check_systems(size, matrices, sides, dtype, device="cpu"):
    S = needing_pivots(2, WIDTH if matrices else 1, size, size, dtype=dtype).requires_grad_()
    b = torch.randn(2, WIDTH if sides else 1, size, 2, dtype=dtype, requires_grad=True)
    got = solved(S, b, matrices, sides, device)
    whole = b.expand(2, got[0].shape[1], size, 2).double()
    expected = torch.linalg.solve(S.double(), whole), torch.linalg.slogdet(S.double()).logabsdet
    seeds = [torch.randn_like(y) for y in got]
    got, expected = ([*ys, *gradients(ys, [S, b], seeds)] for ys in (got, expected))
    for name, y, exact in zip(["x", "logdet", "dS", "db"], got, expected, strict=True):
        scale = exact.abs().max().to(dtype)
        assert_near(y / scale, exact / scale, name, units=32)


def check_bad_systems(size, dtype, device="cpu"):
    """Each spoils its own results and gradients, and no others."""
    S = needing_pivots(2, WIDTH, size, size, dtype=dtype)
    b = torch.randn(2, WIDTH, size, 2, dtype=dtype)
    bad = S.clone()
    bad[0, 1], bad[0, 2, :, 0], bad[0, 3, -1] = 0, 0, bad[0, 3, 0]
    bad[0, 4, 0, -1], bad[0, 5, -1, 0], bad[0, 6] = nan, nan, inf
    results = []
    for matrix in (S.requires_grad_(), bad.requires_grad_()):
        x, d = solved(matrix, b, True, True, device)
        results.append([x, d, *torch.autograd.grad(x.sum() + d.sum(), matrix)])
    untouched = (bad == S).all(-1).all(-1)
    for good, spoiled in zip(*results, strict=True):
        assert torch.equal(good[untouched], spoiled[untouched])
    assert not x[~untouched].isfinite().all(-2).any()
    assert (d[0, 1:4] == -inf).all()
    assert d[0, 4:7].isnan().all()


def check_index(dtype, device="cpu"):
    """The axis H is so long that several tasks share it."""
    cell = stqla.parse("""cell F(x: (G, H)) -> y: (G, H)
        size G = 3
        y = x * index(H) - (x + 1) * index(G)""")
    x = torch.randint(-3, 4, (2, 3, 1001)).to(dtype)
    [y] = run(Subject(cell, x[0].numel(), 1001), [x], device)
    assert torch.equal(y.view_as(x), x * torch.arange(1001) - (x + 1) * torch.arange(3)[:, None])


CHECKS = [check_coordinatewise, check_surrogate, check_over_an_axis, check_index]
