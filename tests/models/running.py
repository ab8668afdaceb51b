"""Short ways to run a model in tests."""

import contextlib

import jax
import numpy as np

from meshift import make_mesh
from meshift.models import decoder, open_model
from meshift.models.layers import Pass
from meshift.models.load import load_params


def jitted(function, *args, mesh=None):
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        return jax.jit(function)(*args)


def loaded(model, mesh, plan=None):
    shapes = model.shapes()
    shardings = (plan or model.plan()).fit(shapes, mesh).shardings
    return load_params(model, jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings))


def logits_of(name, tokens):
    model = open_model(name)
    run = Pass(np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape))
    params = loaded(model, make_mesh("fsdp=1"))
    return np.asarray(jitted(lambda p: decoder.logits(model.config, p, tokens, run), params))
