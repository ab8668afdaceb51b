"""The command line. Each public module here is one command, and holds it as `command`."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING

from meshift.errors import MeshiftError
from meshift.extras import needs

if TYPE_CHECKING:
    import typer


def build() -> "typer.Typer":
    """Collects the commands, none of which imports JAX or another extra until it runs."""
    with needs("cli"):
        import typer

    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Change the device mesh of a running JAX job.")(lambda: None)
    for module in pkgutil.iter_modules(__path__):
        if module.name.startswith("_"):
            continue
        command = importlib.import_module(f"{__name__}.{module.name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=module.name)
        else:
            app.command(module.name)(command)
    return app


def main() -> None:
    try:
        build()(prog_name="meshift")
    except (MeshiftError, OSError) as error:
        sys.exit(f"meshift: {error}")
