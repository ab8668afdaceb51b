"""Runs a function in every process of a real JAX world on loopback."""

import contextlib
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_group(pgid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pgid, signal.SIGKILL)


def run_world(function, *args, processes=2, devices=2, deadline=240, may_die=(), network=None):
    """Calls a module-level `function(*args)` in each process and returns the results by rank.

    Arguments and results are JSON. Ranks in `may_die` may end without a result, and give None.
    With a `network` from tests.namespaces, each process runs on its own host of it.
    Every process gets SIGKILL at the deadline, or as soon as one fails.
    """
    address = f"{network.address(0) if network else '127.0.0.1'}:{free_port()}"
    call = [function.__module__, function.__name__, args, address, processes, devices]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        results = [Path(folder, f"{rank}.json") for rank in range(processes)]
        children = []
        for rank, result in enumerate(results):
            command = [sys.executable, "-m", __name__, json.dumps([*call, rank, str(result)])]
            child = subprocess.Popen(
                [*network.prefix(rank), *command] if network else command,
                cwd=ROOT,
                stdout=stack.enter_context(result.with_suffix(".log").open("w")),
                stderr=subprocess.STDOUT,
                process_group=0,
            )
            stack.callback(child.wait)
            stack.callback(kill_group, child.pid)
            children.append(child)
        end = time.monotonic() + deadline
        while late := [r for r in range(processes) if r not in may_die and not results[r].exists()]:
            dead = [r for r in late if children[r].poll() is not None and not results[r].exists()]
            if dead or time.monotonic() > end:
                logs = (f"rank {r}:\n{results[r].with_suffix('.log').read_text()}" for r in late)
                cause = f"ranks {dead} failed" if dead else f"ranks {late} passed the deadline"
                raise AssertionError("\n".join([cause, *logs]))
            time.sleep(0.05)
        return [json.loads(path.read_text()) if path.exists() else None for path in results]


def _member(module, name, args, address, processes, devices, rank, result):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        address,
        processes,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    value = getattr(importlib.import_module(module), name)(*args)
    Path(result + ".part").write_text(json.dumps(value))
    os.replace(result + ".part", result)
    # Peers may still need this process; the parent ends it.
    time.sleep(600)


if __name__ == "__main__":
    try:
        _member(*json.loads(sys.argv[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    # JAX's own exit would wait for the peers.
    os._exit(1)
