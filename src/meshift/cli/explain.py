"""`meshift explain`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A Hugging Face name, or a folder with config.json.")
    ],
    mesh: Annotated[str, typer.Option(metavar="AXES", help="Such as fsdp=4,tensor=2.")],
    to: Annotated[str | None, typer.Option(metavar="AXES", help="A mesh to move to.")] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A plan, instead of the bundled one.")
    ] = None,
    devices_per_host: Annotated[
        int | None, typer.Option(metavar="N", help="By default, all devices share one host.")
    ] = None,
    hbm: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory of a device, such as 80GiB.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show how a model would be sharded, and what a move would cost, without any device."""
    from meshift.report.explanation import explain

    found = explain(model, mesh, to=to, plan_file=plan, devices_per_host=devices_per_host, hbm=hbm)
    typer.echo(json.dumps(found.as_json()) if as_json else str(found))
