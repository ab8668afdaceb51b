"""Both families in float64 NumPy, one document at a time. A slow test holds it to transformers."""

import math

import numpy as np


def logits(config, weights, tokens):
    w = {name: array.astype(np.float64) for name, array in weights.items()}
    return (_gpt2 if config["model_type"] == "gpt2" else _llama)(config, w, np.asarray(tokens))


def summed_loss(config, weights, row):
    """Of one of PackedRows' rows, whose documents are run apart."""
    total = 0.0
    for segment in np.unique(row["segment_ids"]):
        own = row["segment_ids"] == segment
        scores = logits(config, weights, row["inputs"][own])
        chosen = scores[np.arange(own.sum()), row["targets"][own]]
        total += (np.log(np.exp(scores).sum(-1)) - chosen) @ row["weights"][own]
    return total


def mean_loss(config, weights, rows):
    return sum(summed_loss(config, weights, r) for r in rows) / sum(
        r["weights"].sum() for r in rows
    )


def _attend(qs, ks, vs, scale):
    heads = []
    for at, q in enumerate(qs):
        own = at * len(ks) // len(qs)
        odds = np.tril(np.exp(q @ ks[own].T * scale))
        heads.append(odds / odds.sum(-1, keepdims=True) @ vs[own])
    return np.hstack(heads)


def _gpt2(c, w, tokens):
    def norm(x, name):
        spread = np.sqrt(x.var(-1, keepdims=True) + c.get("layer_norm_epsilon", 1e-5))
        return (x - x.mean(-1, keepdims=True)) / spread * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def gelu(x):
        if c.get("activation_function") == "gelu":
            return x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5))
        return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))

    x = w["transformer.wte.weight"][tokens] + w["transformer.wpe.weight"][: len(tokens)]
    for i in range(c["n_layer"]):
        h = f"transformer.h.{i}"
        scale = (c["n_head"] / c["n_embd"]) ** 0.5 if c.get("scale_attn_weights", True) else 1
        scale /= i + 1 if c.get("scale_attn_by_inverse_layer_idx") else 1
        qkv = np.hsplit(dense(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn"), 3)
        mixed = _attend(*(np.hsplit(part, c["n_head"]) for part in qkv), scale)
        x = x + dense(mixed, f"{h}.attn.c_proj")
        x = x + dense(gelu(dense(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")), f"{h}.mlp.c_proj")
    return norm(x, "transformer.ln_f") @ w.get("lm_head.weight", w["transformer.wte.weight"]).T


def _speed(rope, theta, fraction):
    speed, kind = theta**-fraction, rope.get("rope_type", rope.get("type"))
    if kind != "llama3":
        return speed / rope.get("factor", 1)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = rope["original_max_position_embeddings"] * speed / (2 * np.pi)
    if turns > high:
        return speed
    blend = max(0, (turns - low) / (high - low))
    return speed * (blend + (1 - blend) / rope["factor"])


def _llama(c, w, tokens):
    size = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    rope = c.get("rope_scaling") or c.get("rope_parameters") or {}
    theta = rope.get("rope_theta", c.get("rope_theta", 10000))
    speeds = [_speed(rope, theta, pair / size) for pair in range(0, size, 2)]
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), speeds))

    def rotate(x):
        z = (x[:, : size // 2] + 1j * x[:, size // 2 :]) * turn
        return np.hstack([z.real, z.imag])

    def norm(x, name):
        spread = np.sqrt((x * x).mean(-1, keepdims=True) + c.get("rms_norm_eps", 1e-6))
        return x / spread * w[f"{name}.weight"]

    def dense(x, name):
        return x @ w[f"{name}_proj.weight"].T + w.get(f"{name}_proj.bias", 0)

    x = w["model.embed_tokens.weight"][tokens]
    for i in range(c["num_hidden_layers"]):
        h = f"model.layers.{i}"
        y = norm(x, f"{h}.input_layernorm")
        parts = (dense(y, f"{h}.self_attn.{name}") for name in "qkv")
        q, k, v = (np.hsplit(part, part.shape[1] // size) for part in parts)
        mixed = _attend([*map(rotate, q)], [*map(rotate, k)], v, size**-0.5)
        x = x + dense(mixed, f"{h}.self_attn.o")
        y = norm(x, f"{h}.post_attention_layernorm")
        gate = dense(y, f"{h}.mlp.gate")
        x = x + dense(gate / (1 + np.exp(-gate)) * dense(y, f"{h}.mlp.up"), f"{h}.mlp.down")
    return norm(x, "model.norm") @ w.get("lm_head.weight", w["model.embed_tokens.weight"]).T
