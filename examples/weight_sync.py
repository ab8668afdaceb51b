"""Syncs weights from an FSDP trainer to a tensor-parallel sampler on other hosts, at every step.

Start one process for each host. On one machine, with two CPU devices each:

    for rank in 0 1 2 3; do
        JAX_NUM_CPU_DEVICES=2 python examples/weight_sync.py 127.0.0.1:7700 4 $rank &
    done; wait
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import meshift

WIDTH = 256
INPUTS = np.random.default_rng(0).normal(size=(32, WIDTH)).astype(np.float32)


def init():
    up, down = jax.random.normal(jax.random.key(0), (2, WIDTH, WIDTH)) / WIDTH**0.5
    return {"up": up, "down": down}


def loss(weights):
    outputs = jax.nn.relu(INPUTS @ weights["up"]) @ weights["down"]
    return jnp.mean((outputs - INPUTS) ** 2)


def train(weights):
    return jax.tree.map(lambda w, grad: w - 4 * grad, weights, jax.grad(loss)(weights))


def main(steps=5):
    """The first half of the devices trains and the second samples. Returns the sampler's losses."""
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    half = len(devices) // 2
    trainer = meshift.make_mesh(f"fsdp={half}", devices[:half])
    sampler = meshift.make_mesh(f"replica={half // 2},tensor=2", devices[half:])
    fsdp = NamedSharding(trainer, P("fsdp"))
    tensor_parallel = {
        "up": NamedSharding(sampler, P(None, "tensor")),
        "down": NamedSharding(sampler, P("tensor")),
    }

    # Every process runs every line; a program does nothing where its mesh has no device.
    weights = jax.jit(init, out_shardings=fsdp)()
    step = jax.jit(train, out_shardings=fsdp, donate_argnums=0)
    sample = jax.jit(loss)
    sync = meshift.schedule(weights, tensor_parallel, dtype=jnp.bfloat16)

    losses = []
    for number in range(steps):
        weights = step(weights)
        seen = sample(sync(weights))
        if seen.addressable_shards:
            losses.append(float(seen.addressable_data(0)))
            print(f"step {number}: the sampler's loss is {losses[-1]:.4f} after {sync}")
    return losses


if __name__ == "__main__":
    address, hosts, rank = sys.argv[1:]
    jax.distributed.initialize(
        address,
        int(hosts),
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    main()
