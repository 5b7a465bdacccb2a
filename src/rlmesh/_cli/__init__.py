"""The `rlmesh` command: its subcommands, and how an error becomes a line and an exit status."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from rlmesh._cli.bench import bench
from rlmesh._cli.check import check, describe
from rlmesh._cli.environments import environments
from rlmesh._cli.output import error_line
from rlmesh._cli.replay import replay
from rlmesh._cli.results import compare, report
from rlmesh._cli.run import run, suite
from rlmesh._cli.serve import serve
from rlmesh._envs.rendering import choose_renderer_on_import
from rlmesh._rlmesh import TargetError, add_note
from rlmesh._secrets import redact
from rlmesh._version import __version__
from rlmesh.params import ParamError
from rlmesh.results.text import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="rlmesh")
@click.option("--traceback", "verbose", is_flag=True, help="Show the whole traceback of an error.")
@click.pass_obj
def cli(settings: dict[str, object], verbose: bool) -> None:
    """Serve envs over gRPC, and evaluate policies on them."""
    settings["verbose"] = verbose
    choose_renderer_on_import()


cli.add_command(serve)
cli.add_command(run)
cli.add_command(suite)
cli.add_command(compare)
cli.add_command(report)
cli.add_command(replay)
cli.add_command(bench)
cli.add_command(check)
cli.add_command(describe)
cli.add_command(environments)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command and exit: with 2 for a usage error, 1 for a failure and 130 after Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_: (
        f"warning: {printable(redact(click.unstyle(str(message))))}\n"
    )
    settings: dict[str, object] = {"arguments": arguments}
    try:
        status = cli.main(arguments or ["--help"], "rlmesh", standalone_mode=False, obj=settings)
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit):  # `settings` has "verbose" once a command has begun
            if "verbose" not in settings or (isinstance(error.code, int) and error.code % 256):
                raise
            add_note(error, "sys.exit() was called before the command had finished")
        if settings.get("verbose"):
            click.echo(redact(traceback.format_exc()), err=True, nl=False)
        else:
            click.echo(f"error: {printable(error_line(error))}", err=True)
        status = 2 if isinstance(error, click.UsageError | ParamError | TargetError) else 1
    sys.exit(status)
