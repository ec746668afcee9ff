"""The formulas for one request, in float64 NumPy. They share no code with the library."""

import numpy as np


def f64(*arrays):
    return [None if x is None else np.asarray(x).astype(np.float64) for x in arrays]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def conv(x, weight, state, *, bias=None, activation=None):
    taps = weight.shape[1]
    extended, weight, bias = f64(
        np.concatenate([state[: taps - 1], x.astype(state.dtype)]), weight, bias
    )
    y = np.stack([(extended[t : t + taps] * weight.T).sum(0) for t in range(len(x))])
    if bias is not None:
        y += bias
    return y * sigmoid(y) if activation else y, extended[len(x) :]


def ssd(x, dt, A, B, C, state, *, D=None, z=None, dt_bias=None, dt_softplus=False, dt_limit=None):
    x, dt, A, B, C, state, D, z, dt_bias = f64(x, dt, A, B, C, state, D, z, dt_bias)
    delta = dt if dt_bias is None else dt + dt_bias
    delta = np.clip(np.logaddexp(0, delta) if dt_softplus else delta, *(dt_limit or (0, np.inf)))
    B, C = (np.repeat(m, x.shape[1] // m.shape[1], axis=1) for m in (B, C))
    y = np.empty_like(x)
    for t in range(len(x)):
        update = np.einsum("h,hp,hn->hpn", delta[t], x[t], B[t])
        state = np.exp(A * delta[t])[:, None, None] * state + update
        y[t] = np.einsum("hpn,hn->hp", state, C[t])
    if D is not None:
        y += (D if D.ndim == 2 else D[:, None]) * x
    return y if z is None else y * z * sigmoid(z), state


def attention(q, k, v, *, causal=True, window=None, scale=None, present=None):
    """The output and the LSE `[heads, queries]`. Keys that a query does not see may hold NaN."""
    q, k, v = f64(q, k, v)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    out, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.full(q.shape[:2], -np.inf)
    for i in range(len(q)):
        d = i + len(k) - len(q) - np.arange(len(k))
        seen = (np.abs(d) < (window or np.inf)) & ((d >= 0) | (not causal))
        if present is not None:
            seen &= present
        if seen.any():
            scores = np.einsum("hd,khd->kh", q[i], k[seen]) * (scale or q.shape[-1] ** -0.5)
            lse[i] = np.logaddexp.reduce(scores, axis=0)
            out[i] = np.einsum("kh,khd->hd", np.exp(scores - lse[i]), v[seen])
    return out, lse.T
