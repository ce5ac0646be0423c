"""Dense cells, in the manner of `strong_layers.py`."""


def _from_zeros(xp, step, like, *sequences, states=1):
    """Runs `step` from one state, or a tuple of several, each like a step of `like`."""
    zeros = [xp.zeros_like(like[0]) for _ in range(states)]
    return xp.scan(step, tuple(zeros) if states > 1 else zeros[0], *sequences)


def mgu(xp, w, x):
    def step(h, f, n):
        f = xp.sigmoid(xp.linear(h, w["Uf"], f))
        h = xp.lerp(h, xp.tanh(xp.linear(f * h, w["Un"], n)), f)
        return h, h

    return _from_zeros(xp, step, x, *xp.chunk(xp.linear(x, w["Wf Wn"], w["bf bn"]), 2))


def janet(xp, w, x):
    def step(h, pre):
        s, n = xp.chunk(xp.linear(h, w["Uf Un"], pre), 2)
        h = xp.addcmul(xp.sigmoid(s) * h, xp.sigmoid(1 - s), xp.tanh(n))
        return h, h

    return _from_zeros(xp, step, x, xp.linear(x, w["Wf Wn"], w["bf bn"]))


def ugrnn(xp, w, x):
    def step(h, pre):
        n, z = xp.chunk(xp.linear(h, w["Un Uz"], pre), 2)
        h = xp.lerp(xp.tanh(n), h, xp.sigmoid(z))
        return h, h

    return _from_zeros(xp, step, x, xp.linear(x, w["Wn Wz"], w["bn bz"]))


def mut1(xp, w, x):
    def step(h, z, r, n):
        r = xp.sigmoid(xp.linear(h, w["Vr"], r))
        h = xp.lerp(h, xp.tanh(xp.linear(r * h, w["Vh"], n)), z)
        return h, h

    z, r = xp.chunk(xp.linear(x, w["Wz Wr"], w["bz br"]), 2)
    return _from_zeros(xp, step, x, xp.sigmoid(z), r, xp.tanh(x @ w["Wh"]) + w["bh"])


def ran(xp, w, x):
    def step(state, n, pre):
        h, c = state
        i, f = xp.chunk(xp.sigmoid(xp.linear(h, w["Ui Uf"], pre)), 2)
        c = xp.addcmul(i * n, f, c)
        h = xp.tanh(c)
        return (h, c), h

    return _from_zeros(xp, step, x, x @ w["Wn"], xp.linear(x, w["Wi Wf"], w["bi bf"]), states=2)


def _lstm_gates(xp, pre, c):
    """The new cell state, and the output gate."""
    i, f, g, o = xp.chunk(pre, 4)
    return xp.addcmul(xp.sigmoid(f) * c, xp.sigmoid(i), xp.tanh(g)), xp.sigmoid(o)


def multiplicative_lstm(xp, w, x):
    def step(state, m, pre):
        h, c = state
        c, o = _lstm_gates(xp, xp.linear(m * (h @ w["Um"]), w["Ui Uf Ug Uo"], pre), c)
        h = o * xp.tanh(c)
        return (h, c), h

    pre = xp.linear(x, w["Wi Wf Wg Wo"], w["bi bf bg bo"])
    return _from_zeros(xp, step, x, x @ w["Wm"], pre, states=2)


def lnlstm(xp, w, x):
    def step(state, pre):
        h, c = state
        pre = xp.linear(h, w["Vi Vf Vg Vo"], pre)
        normal = xp.layernorm(pre.reshape(len(h), 4, -1)).reshape(pre.shape)
        c, o = _lstm_gates(xp, xp.addcmul(w["bi bf bg bo"], w["gi gf gg go"], normal), c)
        h = o * xp.tanh(xp.layernorm(c, w["gc"], w["bc"]))
        return (h, c), h

    return _from_zeros(xp, step, x, x @ w["Wi Wf Wg Wo"], states=2)


def lstm(xp, w, x):
    def step(state, pre):
        h, c = state
        c, o = _lstm_gates(xp, xp.linear(h, w["Whi Whf Whg Who"], pre), c)
        h = o * xp.tanh(c)
        return (h, c), h

    bias = w["bii bif big bio"] + w["bhi bhf bhg bho"]
    return _from_zeros(xp, step, x, xp.linear(x, w["Wii Wif Wig Wio"], bias), states=2)


def gru(xp, w, x):
    def step(h, pre):
        r, z, n = xp.chunk(pre, 3)
        hr, hz, hn = xp.chunk(xp.linear(h, w["Whr Whz Whn"], w["bhr bhz bhn"]), 3)
        h = xp.lerp(xp.tanh(xp.addcmul(n, xp.sigmoid(r + hr), hn)), h, xp.sigmoid(z + hz))
        return h, h

    return _from_zeros(xp, step, x, xp.linear(x, w["Wir Wiz Win"], w["bir biz bin"]))


_DENSE = lstm, gru, lnlstm, mgu, janet, ugrnn, mut1, ran, multiplicative_lstm
DENSE = {layer.__name__: layer for layer in _DENSE}
# The weights on the loop, for each cell that has one product there, which reads its last output.
LOOP_WEIGHTS = {
    "lstm": "Whi Whf Whg Who",
    "gru": "Whr Whz Whn",
    "lnlstm": "Vi Vf Vg Vo",
    "janet": "Uf Un",
    "ugrnn": "Un Uz",
    "ran": "Ui Uf",
}
