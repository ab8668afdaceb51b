"""`meshift plan`: works on plan files."""

from pathlib import Path
from typing import Annotated

import typer

command = typer.Typer(help="Work on plan files.", no_args_is_help=True)


@command.command()
def diff(
    old: Annotated[Path, typer.Argument(help="The plan file to start from.")],
    new: Annotated[Path, typer.Argument(help="The plan file to arrive at.")],
    name: Annotated[str, typer.Option(help="The function's name.")] = "shard_model_config",
) -> None:
    """Print the Fiddle code that turns one plan into another.

    The code edits fdl.Config(meshift.Plan, rules=..., axes=..., indivisible=...) in place.
    """
    from meshift.fiddler import _plan_diff
    from meshift.plan import Plan

    print(_plan_diff(Plan.load(old), Plan.load(new), name), end="")
