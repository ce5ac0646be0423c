"""Writes pickled modules and exported programs, with the results that they give.

Later versions must open what a release stored, so run this against a checkout of that release,
once, and never against the code under test:

    git worktree add ../release 5ecdb65
    PYTHONPATH=../release python tests/stored/write_fixtures.py 0.1.0

Each fixture is what `torch.save` or `torch.export.save` wrote, compressed with xz. `results.pt.xz`
has, for each, the arguments of a call, the results, and the gradients of `loss`.
The `.cell` files in `released/` are plain copies from the catalog of 0.1.0.
"""

import io
import lzma
import sys
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves, tree_map

import stqla

# All the sizes differ, so that tensors taken in the wrong order or transposed do not fit.
X, H, BATCH = 3, 4, 2

CELLS = {
    "symmetric": """
        cell Symmetric(x: X) -> h: H
          param V: symmetric
          param U, W, b
          h = tanh(W @ x + V @ h[t-1] + U.T @ (U @ h[t-1]) + b)
    """,
    "applied": """
        cell Applied(x: X) -> h: H
          size N = 2
          param key: N
          param A: N -> H
          param W, B, b
          h = sigmoid(A @ key) * h[t-1] + W @ x + B @ tanh(b)
    """,
    "init": """
        cell Init(x: X) -> h: H
          param W, V, f
          param start: H = uniform(-2, -1)
          param before: X
          init h = 2 * tanh(start)
          init x = before
          h = sigmoid(f) * h[t-2] + W @ x + V @ x[t-1]
    """,
    "delays": """
        cell Delays(x: X) -> h: H
          const lag = 3
          param W, V, U, a, b
          init h = b
          u = tanh(W @ x + V @ x[t-lag] + U @ x[t-1])
          h = a * h[t-lag] + h[t-1] / 4 + u + u[t-2]
    """,
    "ports": """
        cell Ports(x: X, dt: scalar, z: N) -> h: H, total: scalar, echo: N
          size N = 2
          param W, U
          param rate: H = uniform(0.5, 1)
          buffer gain: H = uniform(1, 2)
          echo = z + echo[t-1] / 2
          h = exp(-rate * abs(dt)) * h[t-1] + gain * (W @ x) + U @ z[t-1] / (1 + layer)
          total = total[t-1] + mean(h) * dt[t-1]
    """,
    "heads": """
        cell Heads(x: X) -> y: H
          size K = 3
          size G = 2
          const scale = 1
          param Wk: X -> (G, K)
          param R: K -> K per G
          param Wy: (G, K) -> H
          param a: G = log(uniform(1, 4))
          u = R @ Wk @ x
          s = exp(-exp(a)) * s[t-1] + scale * u
          y = Wy @ s
    """,
    "dropout": """
        cell Dropout(x: X) -> h: H
          param W, V
          h = h[t-1] / 2 + dropout(tanh(W @ dropout(x, 0.25) + V @ h[t-1]), 0.5)
    """,
    "max": """
        cell Max(x: X) -> h: H
          param W
          h = h[t-1] / 2 + W @ (x - max(x, X) + min(X, 4 * x))
    """,
    "bare": "cell Bare(x: X) -> y: X\n y = y[t-1] / 2 + x - x[t-2]",
    # It has a state under each kind of key that the compiler makes up.
    "reuse": """
        use trnn
        def smooth(v) = (v + v[t-1]) / 2

        cell Reuse(x: X, dt: scalar, s: N static) -> h: H
          size N = 2
          size L = 5
          const rounds = 2
          param W: X -> H
          param Q, R: N -> H
          param w: (H, L)
          param A: complex H = complex(-0.5, index(H))
          def settle(v) = v + (tanh(R @ s + z) - v) / rounds
          init h = Q @ s
          u = TRNN(x)
          m = exp(abs(dt) * A) * m[t-1] + smooth(W @ x)
          z = real(m) + dot(w, window(tanh(u), L), L) + locked_dropout(u[t-7], 0.5)
          h = iterate(settle, h[t-1], rounds)
    """,
}


def build(name, hidden_size=H, **options):
    # A catalog cell is parsed from its text, so that no fixture holds a path.
    cell = stqla.parse(CELLS.get(name) or stqla.load(name).text)
    return stqla.compile(cell, X, hidden_size, **options)


def stepped():
    rnn = build("tlstm")
    state = rnn.initial_state(BATCH)
    for _ in range(3):
        _, state = rnn.step(torch.randn(BATCH, X), state)
    return rnn


def pruned():
    rnn = build("trnn")
    prune.l1_unstructured(rnn.l0, "W", 0.5)
    return rnn


ALL = ("state", "lengths", "reset")
STACK = {"num_layers": 2, "bidirectional": True}

# Each fixture's module, and the optional arguments that it is called with.
MODULES = {
    "stacked": (lambda: build("tlstm", num_layers=2, dropout=0.5).eval(), ()),
    "bidirectional": (lambda: build("init", **STACK), ALL),
    "batch_first": (lambda: build("gru", batch_first=True), ("reset",)),
    "options": (lambda: build("heads", sizes={"K": 5}, consts={"scale": 0.3}), ("state",)),
    "converted": (lambda: stqla.from_torch(nn.LSTM(X, H, 2, proj_size=2)), ()),
    "stepped": (stepped, ("state",)),
    "parent": (lambda: nn.Sequential(nn.Linear(X, X), build("lru")), ()),
    "parameterless": (lambda: build("bare", None, dtype=torch.float64), ("state",)),
    "buffers": (lambda: build("ports", num_layers=2), ()),
    "pruned": (pruned, ()),
    "reference": (lambda: build("symmetric", backend="reference"), ()),
    "delay_300": (lambda: build("delays", consts={"lag": 300}), ("state",)),
    "max": (lambda: build("max"), ()),
}
PROGRAMS = {
    "lru": (lambda: build("lru"), ()),
    "mamba": (lambda: build("mamba", sizes={"N": 2}), ("state",)),
    "symmetric": (lambda: build("symmetric"), ()),
    "applied": (lambda: build("applied"), ()),
    "init": (lambda: build("init"), ()),
    "init_reset": (lambda: build("init"), ("state", "reset")),
    "delay_3": (lambda: build("delays"), ALL),
    "delay_20": (lambda: build("delays", consts={"lag": 20}), ("state",)),
    "lengths": (lambda: build("tlstm", batch_first=True), ("lengths",)),
    "dropout": (lambda: build("dropout"), ("lengths", "reset")),
    "dropout_off": (lambda: build("dropout").eval(), ()),
    "ports": (lambda: build("ports"), ("state",)),
    "heads": (lambda: build("heads", sizes={"K": 5}, consts={"scale": 0.3}), ("state",)),
    "bidirectional": (lambda: build("trnn", **STACK), ("lengths", "reset")),
    "converted": (lambda: stqla.from_torch(nn.LSTM(X, H, proj_size=2)), ()),
    "bfloat16": (lambda: build("lru", dtype=torch.bfloat16), ()),
    "max": (lambda: build("max"), ()),
}

# For the second release, each is both pickled and exported.
SECOND = {
    "bidirectional": (lambda: build("trnn", bidirectional=True), ALL),
    "converted": (lambda: stqla.from_torch(nn.LSTM(X, H, proj_size=2)), ()),
    "reuse": (lambda: build("reuse", consts={"rounds": 3}, sizes={"L": 6}), ALL),
    "reuse_from_start": (lambda: build("reuse", batch_first=True).eval(), ()),
}
RELEASES = {"0.1.0": (MODULES, PROGRAMS), "0.2.0": (SECOND, SECOND)}


def arguments(module, wanted, time):
    """The input, and the keyword arguments that are `wanted`."""
    rnn = next(each for each in module.modules() if isinstance(each, stqla.Recurrent))
    lead = (BATCH, time) if rnn.batch_first else (time, BATCH)
    dtype = next(module.parameters(), torch.empty(0, dtype=torch.float64)).dtype
    xs = [torch.randn(*lead, width, dtype=dtype) for width in (X, 1, 2)[: len(rnn.cell.inputs)]]
    if getattr(rnn.cell, "statics", ()):
        xs[2] = torch.randn(BATCH, 2, dtype=dtype)
    options = {
        "state": tree_map(torch.randn_like, rnn.initial_state(BATCH)),
        "lengths": torch.tensor([time, time - 2]),
        "reset": torch.rand(lead) < 0.2,
    }
    return xs[0] if len(xs) == 1 else tuple(xs), {name: options[name] for name in wanted}


def loss(results):
    """A number that every entry of the outputs and of the final state matters to."""
    return sum(leaf.double().sin().sum() for leaf in tree_leaves(results))


def evaluate(module, x, options):
    """The output, the final state, and the gradients by parameter, input and initial state."""
    x, options = tree_map(lambda t: t.clone().requires_grad_(t.is_floating_point()), (x, options))
    torch.manual_seed(0)  # for dropout
    output, state = module(x, **options)
    sources = dict(module.named_parameters()) | options.get("state", {})
    sources |= {f"input {number}": each for number, each in enumerate(tree_leaves(x))}
    grads = torch.autograd.grad(loss((output, state)), [*sources.values()], materialize_grads=True)
    found = {"output": output, "state": state, "gradients": dict(zip(sources, grads, strict=True))}
    return tree_map(lambda tensor: tensor.detach().clone(), found)


def export(module, wanted):
    x, options = arguments(module, wanted, time=5)
    time = {int(module.batch_first): Dim("time")}
    shapes = [tree_map(lambda each: time if each.dim() == 3 else None, x)]
    shapes += [time if k == "reset" else tree_map(lambda _: None, v) for k, v in options.items()]
    program = torch.export.export(module, (x,), options, dynamic_shapes=shapes)
    assert "stqla.forward" in str(program.graph)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of the machine that exports.
    return program


def write(path, save, thing):
    buffer = io.BytesIO()
    save(thing, buffer)
    path.write_bytes(lzma.compress(buffer.getvalue()))


def main(release):
    folder, results = Path(__file__).with_name("released") / release, {}
    folder.mkdir(exist_ok=True)
    for suffix, fixtures in zip(("pt", "pt2"), RELEASES[release], strict=True):
        for name, (make, wanted) in fixtures.items():
            torch.manual_seed(0)
            module, file = make(), f"{name}.{suffix}.xz"
            if suffix == "pt":
                write(folder / file, torch.save, module)
            else:
                write(folder / file, torch.export.save, export(module, wanted))
            x, options = arguments(module, wanted, time=45 if name == "delay_20" else 9)
            results[file] = {"x": x, "options": options, "expected": evaluate(module, x, options)}
    write(folder / "results.pt.xz", torch.save, {"torch": str(torch.__version__), "cases": results})


if __name__ == "__main__":
    main(sys.argv[1])
