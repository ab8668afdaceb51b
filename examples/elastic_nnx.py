"""An ordinary Flax NNX training loop, and the lines that make it elastic.

    python examples/elastic_nnx.py              # the plain loop
    python examples/elastic_nnx.py RUN          # on three hosts, with its record in the folder RUN

While it runs, kill a host that `meshift status RUN` lists, with `kill -9 -PGID`, and add one with
`meshift join RUN`. The last loss stays the same.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import meshift


class Net(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(24, 96, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(96, 24, rngs=rngs)

    def __call__(self, x):
        return self.down(self.dropout(nnx.gelu(self.up(x))))


def build():
    model = Net(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x) - x[:, ::-1]) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def batch(step, mesh=None):
    return np.random.default_rng(step).normal(size=(48, 24)).astype(np.float32)


def plain(steps):
    model, optimizer = build()
    jitted = nnx.jit(train_step)
    return [float(jitted(model, optimizer, batch(step))) for step in range(steps)][-1]


def elastic(steps, out):
    def init():
        return nnx.split(build())

    def step(split, x):
        model, optimizer = nnx.merge(*split)
        loss = train_step(model, optimizer, x)
        return nnx.split((model, optimizer)), loss

    plan = meshift.Plan({"kernel": jax.P("fsdp")})
    done = meshift.elastic.run(init, plan, step, batch, steps=steps, out=out, hosts=3)
    return done.losses[steps - 1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?")
    parser.add_argument("--steps", type=int, default=20_000)
    given = parser.parse_args()
    loss = elastic(given.steps, given.run) if given.run else plain(given.steps)
    print(f"last loss {loss:.6f}")
