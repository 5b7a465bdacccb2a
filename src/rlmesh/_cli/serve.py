"""`rlmesh serve`, which hosts an env or a model."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

import click

from rlmesh._cli.arguments import json_object, python_option
from rlmesh._data.frameworks import FRAMEWORKS
from rlmesh._envs.autoreset import KEYWORDS
from rlmesh._envs.builder import EnvBuilder
from rlmesh._envs.env import is_env
from rlmesh._remote.address import Address
from rlmesh._remote.options import DEFAULT_MESSAGE_BYTES, ServeOptions, ambient_token
from rlmesh._remote.server.env_server import EnvServer
from rlmesh._remote.server.model_server import ModelServer
from rlmesh._targets.lookup import as_env, find, isolation_of
from rlmesh._venvs.environment import Environment
from rlmesh.policies._loader import as_model

F = TypeVar("F", bound=Callable[..., object])

_DEFAULT_PORT = 5555
_SAME_COMMAND = (
    "import sys; from rlmesh._cli import main; main([*sys.argv[1:], '--python', sys.executable])"
)
_SERVING_OPTIONS = (
    "address",
    "num_envs",
    "vectorization_mode",
    "framework",
    "device",
    "autoreset",
    "workflow_edition",
)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _option(*names: str, variable: str | None = None, **settings: Any) -> Callable[[F], F]:
    """Declare an option that the environment variable RLMESH_`variable` may also set."""
    envvar = variable and f"RLMESH_{variable}"
    return click.option(*names, envvar=envvar, show_envvar=True, **settings)


@click.command()
@click.argument("target", required=False)
@_option("--env", "env_target", metavar="TARGET", help="The same as TARGET, for an env.")
@python_option
@_option("--port", type=click.IntRange(0, 65535), help="5555 by default; 0 picks a free one.")
@_option("--host", help="127.0.0.1 by default. Any other needs a token or --allow-anonymous.")
@_option("--address", help="host:port or unix:///path.  [env var: RLMESH_ADDRESS]")
@_option(
    "--kwargs-json",
    "keywords",
    variable="MAKE_KWARGS",
    metavar="JSON",
    callback=json_object,
    help="Keywords for building the target, as a JSON object.",
)
@_option(
    "--framework",
    variable="FRAMEWORK",
    type=click.Choice(FRAMEWORKS),
    help="The type of the env's actions.",
)
@_option("--device", variable="DEVICE", help="Where the env's actions are put.")
@_option(
    "--num-envs", variable="NUM_ENVS", default=1, type=click.IntRange(1), help="Lanes to serve."
)
@_option(
    "--vectorization-mode",
    variable="VECTORIZATION_MODE",
    type=click.Choice(["sync", "async"]),
    help="Serve them as one Gymnasium vector env instead.",
)
@_option(
    "--autoreset",
    type=click.Choice(list(KEYWORDS.values())),
    help="How a vector env restarts its lanes, if it does not say.",
)
@_option("--replicas", default=1, type=click.IntRange(1), help="Instances of a model to build.")
@_option(
    "--protocol", default="rlmesh", type=click.Choice(["rlmesh", "openpi"]), help="For a model."
)
@_option("--workflow-edition", variable="WORKFLOW_EDITION", help="The edition to ask for.")
@_option(
    "--allow-remote-shutdown",
    variable="ALLOW_REMOTE_SHUTDOWN",
    is_flag=True,
    help="Let a client stop the server.",
)
@_option("--token-file", type=_FILE, help="Clients must present this token.  [or RLMESH_TOKEN]")
@_option("--allow-anonymous", is_flag=True, help="Let other machines in without a token.")
@_option("--tls-cert", type=_FILE, help="A PEM certificate chain.")
@_option("--tls-key", type=_FILE, help="Its PEM key.")
@_option("--max-sessions", default=16, show_default=True, help="Most clients with an env at once.")
@_option("--max-message-bytes", default=DEFAULT_MESSAGE_BYTES, help="1 GiB by default.")
@_option(
    "--idle-timeout",
    "idle_timeout_seconds",
    type=float,
    metavar="SECONDS",
    help="Stop after this long without a client.",
)
def serve(
    target: str | None,
    env_target: str | None,
    python: str | None,
    keywords: dict[str, object],
    framework: str | None,
    device: str | None,
    num_envs: int,
    vectorization_mode: str | None,
    autoreset: str | None,
    replicas: int,
    protocol: Literal["rlmesh", "openpi"],
    **flags: Any,
) -> None:
    """Host an env or a model until SIGTERM or Ctrl-C.

    TARGET is env.py, env.py:name, module:name, a benchmark or a Gymnasium id. In a bare file it is
    the one EnvFactory or Model subclass defined there, else `make_env`, `env` or `model`. Unless it
    is an env that is already built, each client gets an env of its own, of the variant it chooses.

    \b
      rlmesh serve env.py --port 5555
      rlmesh serve libero-spatial --num-envs 8
      rlmesh serve CartPole-v1 --kwargs-json '{"render_mode": "rgb_array"}'
    """
    word = target or env_target
    if word is None or (target and env_target):
        raise click.UsageError("name one TARGET to serve, such as env.py or CartPole-v1")
    if misplaced := [name for name in _SERVING_OPTIONS if name in keywords]:
        raise click.UsageError(f"{misplaced} are serving options, not keywords; use their flags")
    address, options = _address_and_options(**flags)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    found, kind = find(word, "env", *["model"] * (not env_target), python=python)
    if isolated := isolation_of(found, python):
        _restart_in(isolated.environment)
    vectorized = num_envs > 1 or vectorization_mode is not None
    if kind == "model":
        if framework or device or autoreset or vectorized:
            raise click.UsageError(
                f"{word} is a model; --framework, --device, --autoreset and lanes are for envs"
            )
        # The server itself refuses a model that is not local, such as a RemoteModel.
        model: Any = as_model(found, word, keywords, lazily=replicas > 1)
        ModelServer(model, address, options=options, replicas=replicas, protocol=protocol)._serve()
        return
    env = as_env(found, word, keywords, any_variant=True)
    if replicas > 1 or protocol != "rlmesh" or (vectorized and is_env(env)):
        raise click.UsageError(
            "--replicas and --protocol are for a model, and --num-envs for an env's factory"
        )
    if device and (framework or getattr(env, "_rlmesh_framework", "numpy")) == "numpy":
        raise click.UsageError("--device requires --framework torch or jax")
    if not is_env(env):
        env = EnvBuilder(env, keywords, num_envs, vectorization_mode, served_here=True)
    server = EnvServer(
        env, address, options=options, framework=framework, device=device, autoreset=autoreset
    )
    server._serve()


def _restart_in(environment: Environment) -> NoReturn:
    """Replace this process by the same command in another interpreter."""
    interpreter = environment.prepare()
    command = interpreter.command(_SAME_COMMAND, *click.get_current_context().obj["arguments"])
    os.execve(command[0], command, interpreter.variables(os.environ))


def _address_and_options(
    address: str | None, host: str | None, port: int | None, token_file: Path | None, **flags: Any
) -> tuple[str, ServeOptions]:
    """Work out where to listen and with which options, from the flags and the environment."""
    from rlmesh._remote.server.endpoint import check_address

    token = ambient_token()
    try:
        if token_file is not None:
            token = token_file.read_text("utf-8-sig").strip()
        if address is None and host is None and port is None:
            address = os.environ.get("RLMESH_ADDRESS") or None
        where = Address.of(
            address, host, _DEFAULT_PORT if address is None and port is None else port
        )
        check_address(where, options := ServeOptions(token=token, **flags))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return str(where), options
