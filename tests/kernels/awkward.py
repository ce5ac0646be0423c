"""Cells that each take an unusual way through the scheduler."""

AWKWARD = {
    "coupled": """cell C(x) -> h
        param Wa, Wb, Wu
        r = 0.9 * sigmoid(Wa @ x)
        re = r * (cos(Wb @ x) * re[t-1] - sin(Wb @ x) * im[t-1]) + Wu @ x
        im = r * (sin(Wb @ x) * re[t-1] + cos(Wb @ x) * im[t-1])
        h = re * im""",
    "swap": """cell C(x) -> h, g
        param W
        a = b[t-1]
        b = a[t-1]
        h = a * W @ x + b
        g = h[t-2]""",
    "long delay": """cell C(x) -> h
        param W, V, a, b
        h = tanh(a * h[t-1] - b * h[t-5] + W @ x + V @ x[t-3])""",
    "delay lines": """cell C(x) -> h, e: scalar
        param W, V, U, a, b
        init c = b
        c = a * c[t-6] - 0.2 * c[t-1] + W @ x[t-17] + V @ x[t-9]
        e = 0.5 * e[t-5] + mean(c)
        h = tanh(U @ h[t-7] + c[t-40] * e)""",
    "weights from parameters": """cell C(x) -> h
        size N = 3
        param W, U, a, b
        param V: symmetric
        param A: (H, N)
        param R: N -> N per H
        gain = softmax(U.T @ (V @ a)) + sum(tanh(R @ A), N)
        h = sigmoid(b - mean(b)) * h[t-1] + gain * (V @ W @ x) + U @ b""",
    "stacked": """cell C(x) -> h
        param W, U, V
        a = sigmoid(W @ x) * a[t-1] + U @ x
        b = sigmoid(a) * b[t-1] + tanh(a[t-1])
        h = sigmoid(V @ b) * h[t-1] + a""",
    "scalars": """cell C(x: X, dt: scalar) -> h: H, n: scalar
        param W, tau: X -> H
        param s: scalar
        n = s * n[t-1] + sigmoid(dt)
        h = exp(-n * s) * h[t-1] + W @ x * mean(tanh(tau @ x)) + s""",
    "scalar loop over a sum": """cell C(x) -> h
        param W
        e = 0.5 * e[t-1] + mean(h[t-1] * h[t-1])
        h = 0.5 * h[t-1] + W @ x / (1 + e)""",
    "norm after a loop": """cell C(x) -> h
        param W, U, g
        c = sigmoid(W @ x) * c[t-1] + softmax(U @ x)
        h = g * layernorm(c) + c""",
    "no loop": """cell C(x) -> h, y: X, k
        param W, b
        h = W @ x
        y = x
        k = b + 1""",
    "shared matrix": """cell C(x) -> h
        param W
        param U: H -> H
        z = W @ x
        h = tanh(U @ h[t-1] + U.T @ h[t-2] + U @ z + z)""",
    "linear loop": """cell C(x) -> h
        param W
        param V: symmetric
        h = V @ h[t-1] + W @ x""",
    "products in sequence": """cell C(x) -> y
        size M = 5
        param W, O
        param A: H -> M
        param B: M -> H
        s = 0.9 * s[t-1] + 0.1 * W @ x
        h = tanh(B @ A @ h[t-1] + s) * sigmoid(s[t-1])
        y = O @ h""",
    "heads": """cell C(x) -> y
        size G = 3
        size K = 9
        size V = 20
        param Wq, Wk: X -> (G, K)
        param Wv: X -> (G, V)
        param Wa: X -> G
        param Wy: (V, G) -> H
        S = sigmoid(Wa @ x) * S[t-1] + outer(softmax(Wk @ x, K), Wv @ x)
        y = Wy @ rmsnorm(sum(S * silu(Wq @ x), K), V)""",
    "delta rule": """cell C(x) -> y
        size K = 10
        param Wq, Wk: X -> K
        param Wv
        param A: (H, K)
        k = rmsnorm(Wk @ x) / 4
        S = A * S[t-1] + outer(k, Wv @ x - sum(S[t-1] * k, K))
        y = sum(S * Wq @ x, K)""",
    "matrix output": """cell C(x) -> S: (K, H), n: K
        size K = 3
        param Wk: X -> K
        param Wv
        S = 0.5 * S[t-1] + outer(Wk @ x, Wv @ x)
        n = sum(S, H)""",
    "blocks": """cell C(x) -> y
        size G = 3
        size K = 7
        param W: X -> (G, K)
        param R: K -> K per G
        param O: (G, K) -> H
        h = tanh(W @ x + R @ h[t-1] + R.T @ h[t-1])
        y = O @ h""",
    "every function": """cell C(x) -> h
        param W, U, p
        a = W @ x
        b = U @ x
        u = relu(a) + softplus(b) + gelu(a) + expm1(b) + log1p(a * a) + sqrt(1 + abs(b))
        v = max(a, b) * min(a, 0.1) + logaddexp(a, b) + where(a > b, a, stopgrad(b)) +
            log(2 + sin(a))
        h = p ** (1 + a * a) * h[t-1] + (1 + b ** 2) ** -p + u / (1 + v ** 2) + (a <= 0)""",
}

# Cells whose values are read from, or written into, parts of other values' memory.
REARRANGED = {
    "packed gates": """cell C(x) -> h
        size Z = H + X
        size G = 4 * H
        param W: Z -> G
        param b: G
        i, f, g, o = split(W @ [h[t-1], x] + b, H, H, H, H)
        c = sigmoid(f) * c[t-1] + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)""",
    "overlapping slices": """cell C(x) -> h, y: Z, last: scalar
        size A = 3
        size B = H - A
        size Z = X + H + 2
        param W
        param U: Z -> H
        a, b = split(h[t-1], A, B)
        c, d = split(h[t-7], B, A)
        h: H = tanh([b, a] + [d, c] / 2 + W @ x + U @ [x, 1, last[t-1], W @ x])
        y = [x, 2, sum(a), h]
        last = at(cumsum(h, H), H, 4) / 4""",
    "shared matrices": """cell C(x) -> h: (R, G, K)
        size R = 9
        size G = 2
        size K = 5
        param W: X -> (R, G, K)
        param U: K -> K
        param V: K -> K per G
        param P: R -> R
        u = W @ x
        h = tanh(V @ u + U @ u + W @ x[t-1] + U @ h[t-1] + V.T @ h[t-1] + P @ h[t-1])""",
    "complex states": """cell C(x) -> y
        size N = 10
        param B: complex X -> N
        param O: complex N -> H
        param a: complex N
        s = a * s[t-1] / 2 + B @ x
        r = s + conj(r[t-7]) / 3
        y = real(O @ r)""",
    "small systems": """cell C(x) -> m: N
        size N = 3
        size M = N
        param W: X -> N
        param F: (N, M)
        param U: N -> N
        k = W @ x
        P: (N, M) = tanh(U @ reshape(P[t-1], (N, M) -> (M, N)) * F +
            outer(k, reshape(m[t-1], N -> M)))
        m = reshape(solve(P + 4 * identity, k, N -> M), M -> N)""",
    "long window": """cell C(x) -> h
        size L = 70
        size M = 3
        param W
        param w: (H, L)
        param a, b: H
        u = a * h[t-1] + sum(w * window(h[t-1], L), L) / 50
        h = tanh(u + amax(window(W @ x, M), M)) * b""",
    "renamed axis": """cell C(x) -> v
        size M = H
        param W
        param w: (M, H)
        u = tanh(sum(sigmoid(w * reshape(v[t-1], H -> M)), M) / M + W @ x)
        v = tanh(sum(sigmoid(w + reshape(u, H -> M)) * w, M) / M) * u""",
}
