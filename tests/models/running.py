"""Short ways to run a model in tests."""

import jax
import numpy as np
from jax.sharding import AbstractMesh

from meshift.models import decoder, open_model
from meshift.models.layers import Pass
from meshift.models.load import load_params
from meshift.notation import parse_mesh


def abstract_mesh(text):
    sizes = parse_mesh(text)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def placed(shapes, plan, mesh):
    return jax.tree.map(
        lambda leaf, sharding: leaf.update(sharding=sharding),
        shapes,
        plan.fit(shapes, mesh).shardings,
    )


def logits_of(name, tokens):
    model = open_model(name)
    run = Pass(np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape))
    forward = jax.jit(lambda params: decoder.logits(model.config, params, tokens, run))
    return np.asarray(forward(load_params(model, model.shapes())))
