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


def delta_rule(q, k, v, gate, beta, state, *, A_log=None, dt_bias=None, **options):
    q, k, v, g, beta, state, A_log, dt_bias = f64(q, k, v, gate, beta, state, A_log, dt_bias)
    q, k = (np.repeat(x, v.shape[1] // x.shape[1], axis=1) for x in (q, k))
    if options.get("normalize_qk", True):
        q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    g = (g if dt_bias is None else g + dt_bias).reshape(*beta.shape, -1)
    rate = 1 if A_log is None else np.exp(A_log)[:, None]
    if options.get("lower_bound"):
        g = options["lower_bound"] * sigmoid(rate * g)
    elif options.get("activate_gate", True):
        g = -rate * np.logaddexp(0, g)
    if options.get("activate_beta", True):
        beta = sigmoid(beta) * (2 if options.get("negative_eigenvalues") else 1)
    o = np.empty_like(v)
    for t in range(len(v)):
        state = state * np.exp(g[t])[:, None, :]
        u = beta[t][:, None] * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state = state + np.einsum("hv,hk->hvk", u, k[t])
        o[t] = np.einsum("hvk,hk->hv", state, q[t]) * options.get("scale", q.shape[-1] ** -0.5)
    return o, state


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
