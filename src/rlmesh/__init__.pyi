from . import adapters, bench, launchers, numpy, params, policies, spaces, wrappers
from ._api.describe import DESCRIBE_SCHEMA_VERSION, describe, describe_json
from ._api.env_factory import EnvFactory
from ._api.model import Model, RemoteModel
from ._api.remote_env import RemoteEnv, RemoteVectorEnv
from ._api.run import run, run_async, session
from ._api.session import Session
from ._api.suite import Task, run_suite, run_suite_async
from ._data.contract import (
    ENV_RESET_OPTIONS_KEY,
    EnvContract,
    current_workflow_edition,
    trial_index,
)
from ._data.values import sanitize_metadata
from ._models.core import NO_ADAPTER, RANDOM_SAMPLE
from ._random_streams import predict_seed
from ._remote.options import ServeOptions
from ._remote.server.env_server import EnvServer
from ._remote.server.model_server import ModelServer
from ._rlmesh import Cancelled, EnvironmentException, ProtocolException, RLMeshException
from ._runtime.driver import CancelToken
from ._version import __version__
from ._watch.hooks import FrameSources, RunContext, RunHooks, StepEvent
from ._watch.recorder import Recorder
from ._watch.view import View
from .adapters import AdapterResolutionError, ObservationRoles, Reader
from .launchers import Ray
from .params import Param, ParamSpec, Variant, Vector
from .results import (
    Comparison,
    EpisodeResult,
    RunResult,
    SuiteResult,
    TelemetryRow,
    compare,
    partial_result,
    write_report,
)

__all__ = [
    "DESCRIBE_SCHEMA_VERSION",
    "ENV_RESET_OPTIONS_KEY",
    "NO_ADAPTER",
    "RANDOM_SAMPLE",
    "AdapterResolutionError",
    "CancelToken",
    "Cancelled",
    "Comparison",
    "EnvContract",
    "EnvFactory",
    "EnvServer",
    "EnvironmentException",
    "EpisodeResult",
    "FrameSources",
    "Model",
    "ModelServer",
    "ObservationRoles",
    "Param",
    "ParamSpec",
    "ProtocolException",
    "RLMeshException",
    "Ray",
    "Reader",
    "Recorder",
    "RemoteEnv",
    "RemoteModel",
    "RemoteVectorEnv",
    "RunContext",
    "RunHooks",
    "RunResult",
    "ServeOptions",
    "Session",
    "StepEvent",
    "SuiteResult",
    "Task",
    "TelemetryRow",
    "Variant",
    "Vector",
    "View",
    "__version__",
    "adapters",
    "bench",
    "compare",
    "current_workflow_edition",
    "describe",
    "describe_json",
    "launchers",
    "numpy",
    "params",
    "partial_result",
    "policies",
    "predict_seed",
    "run",
    "run_async",
    "run_suite",
    "run_suite_async",
    "sanitize_metadata",
    "session",
    "spaces",
    "trial_index",
    "wrappers",
    "write_report",
]
