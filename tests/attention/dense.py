"""The oracle: dense attention and its gradients, by hand in float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from meshift.attention import flash_attention


def mask_of(queries, keys, causal=False, window=None, segment_ids=None):
    i, j = np.arange(queries)[:, None], np.arange(keys)
    mask = np.ones((1, 1, queries, keys), bool)
    left, right = window if isinstance(window, tuple) else (window, window)
    if causal:
        mask &= j <= i
    if left is not None:
        mask &= i - j <= left
    if right is not None:
        mask &= j - i <= right
    if segment_ids is not None:
        of_q, of_k = segment_ids if isinstance(segment_ids, tuple) else (segment_ids,) * 2
        mask = mask & (np.asarray(of_q)[:, None, :, None] == np.asarray(of_k)[:, None, None, :])
    return mask


def dense(q, k, v, bias, d_out, *, soft_cap=None, scale=None, **masking):
    """The output, and the gradients of q, k, v and any bias."""
    q, k, v, d_out = (np.asarray(x, np.float64).swapaxes(1, 2) for x in (q, k, v, d_out))
    key_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    k, v = k.repeat(group, 1), v.repeat(group, 1)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits, slope = scale * q @ k.mT, 1
    if soft_cap is not None:
        slope = np.cosh(logits / soft_cap) ** -2
        logits = soft_cap * np.tanh(logits / soft_cap)
    if bias is not None:
        logits = logits + np.asarray(bias, np.float64)
    logits = np.where(mask_of(q.shape[2], k.shape[2], **masking), logits, -np.inf)
    p = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e300))
    p /= np.maximum(p.sum(-1, keepdims=True), 1)
    dp = d_out @ v.mT
    d_logits = p * (dp - (p * dp).sum(-1, keepdims=True))
    ds = d_logits * slope * scale
    dk, dv = (
        x.reshape(len(x), key_heads, group, *x.shape[2:]).sum(2) for x in (ds.mT @ q, p.mT @ d_out)
    )
    results = [x.swapaxes(1, 2) for x in (p @ v, ds @ k, dk, dv)]
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        results.append(
            d_logits.sum(tuple(d for d in range(4) if shape[d] == 1)).reshape(bias.shape)
        )
    return results


def arrays(batch=2, lengths=(40, 40), heads=(4, 2), dim=8, bias=None, dtype=np.float32, seed=0):
    """Random q, k, v, bias and d_out. `bias` has a 1 for each dimension that it spans."""
    random = np.random.default_rng(seed)
    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    of_q, of_k = ((batch, n, h) for n, h in zip(lengths, heads, strict=True))
    shapes = [(*of_q, dim), (*of_k, dim), (*of_k, value_dim), None, (*of_q, value_dim)]
    if bias is not None:
        shapes[3] = np.where(bias, (batch, heads[0], *lengths), 1)
    return [None if s is None else random.normal(size=s).astype(dtype) for s in shapes]


def documents(batch, length, seed=0, count=4):
    """Packed documents, other in each row, with ids in no order."""
    random = np.random.default_rng(seed)
    ids = random.permutation(np.arange(-2, count - 2, dtype=np.int32) * 7)
    return ids[np.sort(random.integers(count, size=(batch, length)))]


def with_gradients(attention=flash_attention, **options):
    """A function of what `arrays` gives, with the results of `dense`."""

    def both(q, k, v, bias, d_out):
        out, pull = jax.vjp(lambda *x: attention(*x[:3], bias=x[3], **options), q, k, v, bias)
        return [out, *(x for x in pull(d_out) if x is not None)]

    return both


def compiled(function, *inputs):
    return jax.jit(function).lower(*inputs).compile()


def assert_matches(results, inputs, **options):
    ours = ("backend", "interpret", "mesh", "spec")
    expected = dense(*inputs, **{name: x for name, x in options.items() if name not in ours})
    tolerance = {2: 2e-2, 4: 2e-5, 8: 1e-12}[jnp.dtype(inputs[0].dtype).itemsize]
    assert len(results) == len(expected)
    for name, got, want in zip(
        ("out", "dq", "dk", "dv", "d_bias"), results, expected, strict=False
    ):
        assert (got.shape, got.dtype) == (want.shape, inputs[0].dtype), name
        limit = tolerance * max(1, np.abs(want).max())
        np.testing.assert_allclose(np.asarray(got, np.float64), want, 0, limit, err_msg=name)


def check(inputs, attention=flash_attention, **options):
    results = compiled(with_gradients(attention, **options), *inputs)(*inputs)
    assert_matches(results, inputs, **options)
    return results


@st.composite
def calls(draw, longest=40):
    """The inputs and options of any call."""
    lengths = st.integers(1, longest)
    queries = draw(lengths)
    keys = draw(st.just(queries) | lengths)
    batch, seed = draw(st.sampled_from([2, 1, 3])), draw(st.integers(0, 99))
    inputs = arrays(
        batch,
        (queries, keys),
        heads=draw(st.sampled_from([(4, 2), (2, 2), (4, 1), (9, 3), (1, 1)])),
        dim=draw(st.sampled_from([8, 5, (8, 12)])),
        bias=draw(st.none() | st.tuples(*[st.booleans()] * 4)),
        dtype=draw(st.sampled_from([np.float32, np.float32, jnp.bfloat16])),
        seed=seed,
    )
    side = st.none() | st.integers(0, longest // 2)
    options = {
        "causal": draw(st.booleans()),
        "window": draw(st.tuples(side, side)),
        "soft_cap": draw(st.sampled_from([None, 2.0])),
        "scale": draw(st.sampled_from([None, 0.7])),
    }
    if draw(st.booleans()):
        options["segment_ids"] = (documents(batch, queries, seed), documents(batch, keys, seed))
    return inputs, options
