"""A job whose hosts meshift starts itself, on this machine or on Ray."""

import contextlib
import os
import secrets
import sys
from collections.abc import Callable
from typing import Any

from meshift.elastic.folder import LOGS, Folder
from meshift.elastic.job import Functions, Options, Result
from meshift.elastic.link import Message
from meshift.elastic.local import LocalCluster
from meshift.elastic.roster import Cluster, Roster
from meshift.elastic.session import Session
from meshift.errors import InputError
from meshift.extras import needs

with needs("elastic"):
    import cloudpickle

_OF_THIS_MACHINE = ("jax_platforms", "jax_platform_name", "jax_num_cpu_devices")


def run_with_keepers(
    functions: Functions,
    options: Options,
    open_folder: Callable[[], Folder],
    on_event: Callable[[Message], object] | None,
    ray: str | None,
) -> Result:
    job = _job(functions, options, local=ray is None)
    with contextlib.ExitStack() as undo:
        folder = open_folder()
        undo.callback(folder.close, refused=True)
        cluster: Cluster
        if ray is None:
            cluster = LocalCluster(options.hosts)
        else:
            from meshift.elastic.ray_cluster import RayCluster

            cluster = RayCluster(ray)
        undo.callback(cluster.close)
        secret = secrets.token_bytes(32)
        session = Session(options, folder, cluster.address, secret)
        undo.pop_all()
    settings = {
        "controller": session.server.address,
        "secret": secret.hex(),
        "timeout": options.host_timeout,
        "logs": str(folder.path / LOGS),
    }
    return session.run(Roster(cluster, settings, job, session.log, session.first_host()), on_event)


def _job(functions: Functions, options: Options, *, local: bool) -> dict[str, Any]:
    """What a worker needs to take the place of this process."""
    try:
        blob = cloudpickle.dumps(functions)
    except Exception as error:
        raise InputError(
            f"The job's functions cannot be sent to workers: {error}. Open files, locks and"
            " devices belong inside the functions, not in what they close over."
        ) from error
    config = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    return {
        "blob": blob,
        "path": [os.path.abspath(entry) for entry in sys.path],
        "directory": os.getcwd(),
        "config": {
            name: value
            for name, value in config.items()
            if isinstance(value, str | int | float) and (local or name not in _OF_THIS_MACHINE)
        },
        "mesh": options.mesh or "fsdp=1",
        "steps": options.steps,
        "devices_per_host": options.devices_per_host,
        "shares_machine": local and (options.hosts > 1 or options.devices_per_host is not None),
        "checkpoints": bool(options.checkpoint_every),
    }
