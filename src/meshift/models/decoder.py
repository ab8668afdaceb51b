"""The forward pass and the loss of any architecture, on the mesh of the context or on none."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from meshift.models.architecture import Architecture
from meshift.models.axes import COLUMNS, ROWS, place
from meshift.models.layers import Params, Pass
from meshift.models.vocabulary import Vocabulary


def logits(config: Architecture, params: Params, tokens: jax.Array, run: Pass) -> jax.Array:
    """`f32[rows, tokens, vocabulary]`. Training never builds this: see `summed_loss`."""
    vocabulary = Vocabulary.for_batch(config.vocab_size, tokens.shape)
    x = _body(config, params, vocabulary.embed(vocabulary.spread(params["embedding"]), tokens), run)
    head = params["embedding" if config.tied else "head"]
    return run.project("btd,vd->btv", x, {"weight": head}).astype(jnp.float32)


def summed_loss(
    config: Architecture,
    params: Params,
    rows: Mapping[str, jax.Array],
    run: Pass,
    *,
    remat: bool = False,
) -> jax.Array:
    """The cross-entropy of `rows["targets"]`, times `rows["weights"]`, summed."""
    vocabulary = Vocabulary.for_batch(config.vocab_size, rows["inputs"].shape)
    table = vocabulary.spread(params["embedding"])
    x = _body(config, params, vocabulary.embed(table, rows["inputs"]), run, remat)
    head = table if config.tied else vocabulary.spread(params["head"])
    return vocabulary.cross_entropy(head, x.astype(run.dtype), rows["targets"], rows["weights"])


def _body(
    config: Architecture, params: Params, x: jax.Array, run: Pass, remat: bool = False
) -> jax.Array:
    def block(x: jax.Array, numbered: tuple[jax.Array, Params]) -> tuple[jax.Array, None]:
        at, layer = numbered
        normed = config.norm(x, layer["attention_norm"])
        x = run.add(x, config.attention(layer["attention"], normed, run, at), 2 * at + 1)
        normed = config.norm(x, layer["mlp_norm"])
        return run.add(x, config.mlp(layer["mlp"], normed, run), 2 * at + 2), None

    x = place(run.dropout(config.add_positions(params, x, run), 0), ROWS, COLUMNS)
    # A scan, so that compiling, which every new mesh needs, takes no longer for a deeper model.
    x, _ = jax.lax.scan(
        jax.checkpoint(block, prevent_cse=False) if remat else block,
        x,
        (jnp.arange(config.layers), params["layers"]),
    )
    return config.norm(x, params["norm"])
