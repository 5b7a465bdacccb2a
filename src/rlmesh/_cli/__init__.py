"""The `rlmesh` command."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import click

from rlmesh._cli.bench import bench
from rlmesh._cli.check import check
from rlmesh._cli.compare import compare
from rlmesh._cli.describe import describe
from rlmesh._cli.replay import replay
from rlmesh._cli.report import report
from rlmesh._cli.run import run
from rlmesh._cli.serve import serve
from rlmesh._cli.suite import suite
from rlmesh._rlmesh import TargetError, add_note, without_trace
from rlmesh._secrets import redact
from rlmesh._version import __version__
from rlmesh.params import ParamError
from rlmesh.results.text import printable

_PACKAGE = Path(__file__).parents[1]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="rlmesh")
@click.option("--traceback", "verbose", is_flag=True, help="Show the whole traceback of an error.")
@click.pass_obj
def cli(settings: dict[str, bool], verbose: bool) -> None:
    """Serve envs over gRPC, and evaluate policies on them."""
    settings["verbose"] = verbose


cli.add_command(serve)
cli.add_command(run)
cli.add_command(suite)
cli.add_command(compare)
cli.add_command(report)
cli.add_command(replay)
cli.add_command(bench)
cli.add_command(check)
cli.add_command(describe)


def one_line(error: BaseException) -> str:
    """The cause, and the innermost place in the user's own code."""
    text = without_trace(error)
    if isinstance(error, click.ClickException):
        return " ".join(redact(error.format_message()).split())
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not Path(frame.filename).is_relative_to(_PACKAGE)
        and not Path(frame.filename).is_relative_to(sys.prefix)
        and not Path(frame.filename).is_relative_to(sys.base_prefix)
    ]
    where = [f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}"] if frames else []
    if frames or not text or isinstance(error, LookupError | SyntaxError | SystemExit):
        text = f"{type(error).__name__}: {text}"
    details = "; ".join([*where, *getattr(error, "__notes__", ())])
    return " ".join(redact(text).split()) + (f" ({redact(details)})" if details else "")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    warnings.formatwarning = lambda message, *_: (
        f"warning: {printable(redact(click.unstyle(str(message))))}\n"
    )
    settings: dict[str, bool] = {}  # it is filled in as a command begins
    try:
        status = cli.main(arguments or ["--help"], "rlmesh", standalone_mode=False, obj=settings)
    except (click.Abort, KeyboardInterrupt):
        status = 130
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit):
            if not settings or (isinstance(error.code, int) and error.code % 256):
                raise
            add_note(error, "sys.exit() was called before the command had finished")
        if settings.get("verbose"):
            click.echo(redact(traceback.format_exc()), err=True, nl=False)
        else:
            click.echo(f"error: {printable(one_line(error))}", err=True)
        status = 2 if isinstance(error, click.UsageError | ParamError | TargetError) else 1
    sys.exit(status)
