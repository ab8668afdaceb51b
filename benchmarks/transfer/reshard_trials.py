"""One contender on one move, as run in each process of a fresh world."""

import functools
import itertools
import math
import re
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import meshift
from benchmarks.transfer.trees import TREES
from meshift.jax_private import adopt_each, exchange, shards_in_order
from meshift.transfer import memory

# Source mesh and spec, then the target's. A vector is sharded like rows.
MOVES = {
    "8 to 6": ("x=8", ("x",), "x=6", ("x",)),
    "rows to columns": ("x=8", ("x",), "x=8", (None, "x")),
    "6 to 2x4": ("x=6", ("x",), "x=2,y=4", ("x", "y")),
    "4 rows to 3 columns": ("x=4", ("x",), "x=3", (None, "x")),
}
_names = map("trial-{}".format, itertools.count())


def shardings(shapes, axes, spec):
    mesh = meshift.make_mesh(axes)
    return [NamedSharding(mesh, P(*spec) if len(shape) > 1 else P("x")) for shape in shapes]


@functools.cache
def _numbering(shape, sharding):
    def make(start):
        at = sum(jax.lax.broadcasted_iota("f4", shape, d) * (d + 2) for d in range(len(shape)))
        return at + start

    return jax.jit(make, out_shardings=sharding)


def numbered(shapes, layout, start):
    """New arrays in XLA's own memory, as a training step leaves them."""
    made = [_numbering(*each)(float(start)) for each in zip(shapes, layout, strict=True)]
    return jax.block_until_ready(made)


def verify(arrays, targets, start):
    for array, target in list(zip(arrays, targets, strict=True))[:11]:
        expected = _numbering(array.shape, target)(float(start))
        for got, wanted in zip(array.addressable_shards, expected.addressable_shards, strict=True):
            np.testing.assert_equal(np.array_equal(got.data, wanted.data), True)


def reshard(targets, folder, **options):
    return lambda tree: meshift.reshard(tree, targets, **options)


def kept_schedule(targets, folder):
    kept = []

    def move(tree):
        if not kept:
            kept.append(meshift.schedule(tree, targets))
        return kept[0](tree)

    return move


def device_put(targets, folder):
    return lambda tree: jax.device_put(tree, targets)


def plain_copy(size):
    """As many bytes in one piece, copied into new memory by two threads: the machine's limit."""
    halves = np.ones((2, size // 2), "u1")

    def move(tree):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(np.copy, halves))

    return move


def jax_alone(shapes, targets):
    """What JAX takes to show each source shard to NumPy and to adopt each new one. Copies nothing.

    These are the cheapest calls that it has for the two, with the garbage collector held off.
    """
    groups = []
    for (shape, target), count in Counter(zip(shapes, targets, strict=True)).items():
        sizes = target.shard_shape(shape)
        shard = memory.carve([4 * math.prod(sizes)])[0].view("f4").reshape(sizes)
        groups.append((shape, target, [[shard] * len(target.addressable_devices)] * count))

    @memory.uncollected()
    def move(tree):
        for array in tree:
            for shard in shards_in_order(array):
                np.asarray(shard)
        return [adopt_each(shape, np.dtype("f4"), *rest, False) for shape, *rest in groups]

    return move


def _own_part(whole, target):
    return jax.make_array_from_callback(
        whole.shape, target, lambda index: whole[index].copy(), dtype=whole.dtype
    )


def allgather(targets, folder):
    """A leaf at a time, which is faster and leaner than the usual call on a whole tree."""
    gather = functools.partial(multihost_utils.process_allgather, tiled=True)
    return lambda tree: list(map(_own_part, map(gather, tree), targets))


def allgather_whole(targets, folder):
    gather = functools.partial(multihost_utils.process_allgather, tiled=True)
    return lambda tree: list(map(_own_part, gather(tree), targets))


def orbax(targets, folder):
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def move(tree):
        path = Path(folder, next(_names))
        checkpointer.save(path, tree)
        wanted = [
            ocp.ArrayRestoreArgs(sharding=target, global_shape=array.shape, dtype=array.dtype)
            for array, target in zip(tree, targets, strict=True)
        ]
        return checkpointer.restore(path, args=ocp.args.PyTreeRestore(tree, restore_args=wanted))

    return move


class RawTcp:
    """The bytes that cross between processes, already packed, on plain sockets.

    The first call connects and receives into new memory; later ones reuse both.
    """

    def __init__(self, traffic):
        self.rank = jax.process_index()
        self.outgoing = {b: np.ones(n, "u1") for (a, b), n in traffic.items() if a == self.rank}
        self.incoming = {a: np.empty(n, "u1") for (a, b), n in traffic.items() if b == self.rank}
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.ports = exchange("ports", self.listener.getsockname()[1], 120)
        self.senders, self.receivers = {}, {}

    def send(self, peer):
        if peer not in self.senders:
            self.senders[peer] = socket.create_connection(("127.0.0.1", self.ports[peer]))
        self.senders[peer].sendall(bytes([self.rank]))
        self.senders[peer].sendall(self.outgoing[peer])

    def receive(self, slot):
        if slot not in self.receivers:
            self.receivers[slot] = self.listener.accept()[0]
        view = self.incoming[self.receivers[slot].recv(1)[0]].data
        while view.nbytes:
            view = view[self.receivers[slot].recv_into(view, 0, socket.MSG_WAITALL) :]

    def __call__(self, tree):
        threads = [threading.Thread(target=self.send, args=[peer]) for peer in self.outgoing]
        threads += [threading.Thread(target=self.receive, args=[slot]) for slot in self.incoming]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


CONTENDERS = {
    "reshard": reshard,
    "reshard, donated": functools.partial(reshard, donate=True, max_bytes=32 << 20),
    "kept schedule": kept_schedule,
    "via device": functools.partial(reshard, via="device"),
    "device_put": device_put,
    "allgather": allgather,
    "allgather, whole": allgather_whole,
    "Orbax": orbax,
}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def trial(contender, tree, move, repeats, folder):
    """The seconds of each call, and this process's extra peak memory and output in the first."""
    shapes = TREES[tree]
    sources, targets = shardings(shapes, *MOVES[move][:2]), shardings(shapes, *MOVES[move][2:])
    # Like every peer, meshift is imported before the clock starts.
    plan = meshift.schedule
    if contender == "raw TCP":
        run = RawTcp(plan(numbered(shapes, sources, 0), targets).traffic)
    elif contender == "plain copy":
        run = plain_copy(sum(4 * math.prod(shape) for shape in shapes))
    elif contender == "JAX alone":
        run = jax_alone(shapes, targets)
    else:
        run = CONTENDERS[contender](targets, folder)
    seconds, processor, peaks = [], [], []
    for call in range(1 + repeats):
        arrays = numbered(shapes, sources, call)
        memory.trim()
        # A virtual machine may hand idle pages back to its host, and then pays several times
        # the usual price for touching them. This makes every contender's free memory recent.
        np.empty(3 * sum(array.nbytes for array in arrays) // jax.process_count(), "u1")[::4096] = 1
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        exchange(next(_names), None, 600)
        start = max(exchange(next(_names), time.time(), 600)) + 0.15
        time.sleep(max(0, start - time.time()))
        used = time.process_time()
        result = jax.block_until_ready(run(arrays))
        end = time.time()
        processor.append(time.process_time() - used)
        peaks.append(resident("VmHWM") - before)
        # Asleep, so that early finishers leave the cores to the others.
        time.sleep(0.3)
        seconds.append(max(exchange(next(_names), end, 600)) - start)
        if call == repeats and contender in CONTENDERS:
            verify(result, targets, call)
        del result, arrays
    output = sum(
        4 * np.prod(target.shard_shape(shape)) * len(target.addressable_devices)
        for shape, target in zip(shapes, targets, strict=True)
    )
    return {"seconds": seconds, "processor": processor, "peaks": peaks, "output": int(output)}
