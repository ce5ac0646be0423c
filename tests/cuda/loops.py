"""Dense loops that between them reach every path of their Triton kernels."""

import torch

import stqla
from stqla import compiler
from stqla.compiler import Task
from stqla.targets.cuda import target
from stqla.targets.cuda.jobs import LoopJob
from tests.cuda import cases
from tests.kernels.harness import Subject

OWN = {
    "gru, reset first": """cell C(x) -> h
        param Wr, Wz, Wn, Ur, Uz, Un, br, bz, bn
        r = sigmoid(Wr @ x + Ur @ h[t-1] + br)
        z = sigmoid(Wz @ x + Uz @ h[t-1] + bz)
        h = (1 - z) * tanh(Wn @ x + Un @ (r * h[t-1]) + bn) + z * h[t-1]""",
    "every function on a loop": """cell C(x) -> h
        param W, U, V, p
        a = W @ x + U @ h[t-1]
        b = V @ h[t-1]
        u = relu(a) + softplus(b) + gelu(a) + expm1(b) + log1p(a * a) + sqrt(1 + abs(b)) + erf(b)
        v = max(a, b) * min(a, 0.1) + logaddexp(a, b) + where(a > b, a, stopgrad(b)) + elu(b) +
            log(2 + sin(a)) + cos(b) + tan(tanh(a)) + atan(b) + silu(a) + logsigmoid(b) +
            clamp(a, -0.3, p) + rsqrt(1 + b * b) + sign(a) + floor(a) + ceil(b) + round(b) + a % p
        h = tanh(p ** (1 + a * a) * h[t-1] + (1 + b ** 2) ** -p + (u + v) / (9 + v ** 2))""",
    "sums and scalars": """cell C(x: X, dt: scalar) -> h: H, e: scalar
        param W, U, V
        param s: scalar
        e = s * e[t-1] + mean(h[t-1] * tanh(V @ h[t-1])) * sigmoid(dt)
        h = softmax(W @ x + U @ h[t-1]) * 4 + tanh(e) * h[t-1] / 2""",
    "ordered neurons": """cell C(x) -> h
        param W, U, V
        f = cumsum(softmax(W @ x + U @ h[t-1]), H)
        h = f * h[t-1] + (1 - f) * tanh(V @ h[t-1] + 1)""",
    "heads that meet": """cell C(x) -> h: (G, K)
        size G = 3
        size K = H / G
        param W: X -> (G, K)
        param U: (G, K) -> (G, K)
        param R: K -> K per G
        z = W @ x + R @ h[t-1]
        h = tanh(layernorm(z, (G, K)) + softmax(z, G) + U @ h[t-1])""",
}


def loop(name, width, **options):
    if name == "slstm":
        return Subject(stqla.load(name), 6, width, {"G": 3}, **options)
    if name in OWN:
        return Subject(stqla.parse(OWN[name]), 6, width, **options)
    return cases.subject(name, width, **options)


def codes(subject, dtype=torch.float32):
    """Those of each dense loop, forward and then backward."""
    program = subject.variant(dtype).program
    tasks = Task(save=True), Task(False, *program.differentiable)
    jobs = (job for task in tasks for job in compiler.build(program, target, task).code.jobs)
    return [job.code for job in jobs if isinstance(job, LoopJob)]
