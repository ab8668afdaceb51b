"""DiLoCo-style training: islands of devices train apart, and meet now and then to average.

Run it on 8 CPU devices with: python examples/diloco.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import meshift

ISLANDS, ROUNDS, INNER_STEPS, ROWS, WIDTH = 2, 8, 20, 64, 16
INNER = optax.adam(0.02)
OUTER = optax.sgd(0.7, momentum=0.5, nesterov=True)
PLAN = meshift.Plan({"hidden": P(None, "fsdp"), "out": P("fsdp")})


def loss_of(params, x):
    prediction = jnp.tanh(x @ params["hidden"]) @ params["out"]
    return jnp.mean((prediction - jnp.sin(x[:, 0]) + x[:, 1] / 2) ** 2)


def inner_steps(params, state, batches):
    """One island's work between two meetings. No byte leaves the island."""

    def step(carry, x):
        params, state = carry
        updates, state = INNER.update(jax.grad(loss_of)(params, x), state)
        return (optax.apply_updates(params, updates), state), None

    (params, state), _ = jax.lax.scan(step, (params, state), batches)
    # A new first dimension, which the join grows from 1 to the number of islands.
    return jax.tree.map(lambda p: p[None], params), state


def outer_step(params, state, stacked):
    """Takes the islands' mean change as a gradient."""
    change = jax.tree.map(lambda p, each: p - each.mean(axis=0), params, stacked)
    updates, state = OUTER.update(change, state)
    return optax.apply_updates(params, updates), state


def train(mesh):
    """Yields the loss on unseen rows, before the first round and after each."""
    random = np.random.default_rng(0)
    params = {
        "hidden": random.normal(0, 0.25, (WIDTH, 32)).astype(np.float32),
        "out": np.zeros(32, np.float32),
    }
    unseen = random.normal(size=(512, WIDTH)).astype(np.float32)
    state = {"params": params, "inner": INNER.init(params), "outer": OUTER.init(params)}
    shardings = PLAN.shardings(state, mesh)
    state = meshift.reshard(state, shardings)
    params, outer_state = state["params"], state["outer"]
    meet = jax.jit(outer_step, out_shardings=(shardings["params"], shardings["outer"]))

    # Each island keeps its own optimizer state, on its own part of the mesh.
    inner_states = meshift.split_by_mesh_axis(state["inner"], "island", donate=True)
    steps = []
    for island in inner_states:
        own = jax.tree.map(lambda leaf: leaf.sharding, island)
        stacked = jax.tree.map(lambda s: s.update(spec=P("island", *s.spec)), own[0].mu)
        steps.append(jax.jit(inner_steps, out_shardings=(stacked, own)))

    yield float(loss_of(params, unseen))
    for _ in range(ROUNDS):
        rows = random.normal(size=(INNER_STEPS, ISLANDS * ROWS, WIDTH)).astype(np.float32)
        rows = jax.device_put(rows, NamedSharding(mesh, P(None, ("island", "fsdp"))))
        # Every island gets all the parameters and its share of the rows, without a copy.
        parts = meshift.split_by_mesh_axis((params, rows), "island")
        results = [
            step(own_params, own_state, own_rows)
            for step, (own_params, own_rows), own_state in zip(
                steps, parts, inner_states, strict=True
            )
        ]
        trained, inner_states = zip(*results, strict=True)
        joined = meshift.concatenate_by_mesh_axis(trained, "island", donate=True)
        params, outer_state = meet(params, outer_state, joined)
        yield float(loss_of(params, unseen))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for number, loss in enumerate(train(meshift.make_mesh(f"island={ISLANDS},fsdp=4"))):
        print(f"round {number}  loss {loss:.4f}")
