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


def attention(
    q,
    k,
    v,
    *,
    causal=True,
    window=None,
    scale=None,
    present=None,
    rel=None,
    sinks=None,
    soft_cap=None,
):
    """The output and the LSE `[heads, queries]`. Keys that a query does not see may hold NaN."""
    q, k, v, sinks = f64(q, k, v, sinks)
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    out, lse = (
        np.zeros((*q.shape[:2], v.shape[-1])),
        np.full(q.shape[:2], -np.inf if sinks is None else sinks),
    )
    for i in range(len(q)):
        d = i + len(k) - len(q) - np.arange(len(k))
        seen = (np.abs(d) < (window or np.inf)) & ((d >= 0) | (not causal))
        if present is not None:
            seen &= present
        if seen.any():
            scores = np.einsum("hd,khd->kh", q[i], k[seen]) * (scale or q.shape[-1] ** -0.5)
            if soft_cap is not None:
                scores = soft_cap * np.tanh(scores / soft_cap)
            if rel is not None:
                scores += np.pad(*f64(rel[i]), [(0, 0), (0, len(k))])[:, d[seen]].T
            lse[i] = np.logaddexp(lse[i], np.logaddexp.reduce(scores, axis=0))
            out[i] = np.einsum("kh,khd->hd", np.exp(scores - lse[i]), v[seen])
    return out, lse.T


def mla(q, up, rows, rope_dim, **options):
    """The expanded form, from a request's rows of `[latent | rotary key]`."""
    up, rows = f64(up, rows)
    latent, rope = np.split(rows, [len(up)], axis=1)
    k, v = np.split(np.einsum("kl,lhc->khc", latent, up), [q.shape[-1] - rope_dim], axis=2)
    k = np.concatenate([k, np.repeat(rope[:, None], q.shape[1], axis=1)], axis=2)
    return attention(q, k, v, **options)[0]


def latent_attention(q, rows, rank, **options):
    return attention(q, rows[:, None], rows[:, None, :rank], **options)[0]


def qkvr(x, k_weight, v_weight, q_norm, k_norm, rel_proj, *, heads, tau=None, eps=1e-6):
    """q, rel, the raw keys and values, k and v, of a request from its first token on."""
    dtype, dim, channels = x.dtype, len(q_norm), len(k_weight)
    groups = np.split(*f64(x), np.cumsum([heads * dim, channels, channels]), axis=1)

    def rounded(y):
        return y.astype(dtype).astype(np.float64)

    def norm(u, gain):
        u = u.reshape(len(u), -1, dim)
        return rounded(u / np.sqrt((u**2).mean(-1, keepdims=True) + eps) * f64(gain)[0])

    q, rel = norm(groups[0], q_norm), groups[3].reshape(len(x), heads, -1) @ f64(rel_proj)[0]
    if tau is not None:
        q, rel = (rounded(rounded(y) * f64(tau)[0][:, None, None]) for y in (q, rel))
    k, v = (
        rounded(conv(u, weight, np.zeros((weight.shape[1] - 1, channels)))[0] + u)
        for u, weight in zip(groups[1:3], (k_weight, v_weight), strict=True)
    )
    raw = [u.reshape(len(x), -1, dim) for u in groups[1:3]]
    return q, rel, raw, norm(k, k_norm), v.reshape(len(x), -1, dim)
