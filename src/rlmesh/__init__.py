"""Serve envs and policies over gRPC, match them by role, and evaluate one on the other."""

from rlmesh import _core as _core  # first, so that a missing build is the error that users see
from rlmesh import adapters, numpy, params, spaces
from rlmesh._api.describe import DESCRIBE_SCHEMA_VERSION, describe, describe_json
from rlmesh._api.entry import run, run_async, session
from rlmesh._api.env_factory import EnvFactory
from rlmesh._api.env_server import EnvServer
from rlmesh._api.model import Model, RemoteModel
from rlmesh._api.model_core import NO_ADAPTER, RANDOM_SAMPLE
from rlmesh._api.model_server import ModelServer
from rlmesh._api.remote_env import RemoteEnv, RemoteVectorEnv
from rlmesh._api.session import Session
from rlmesh._api.suite import Task, run_suite, run_suite_async
from rlmesh._contract import (
    ENV_RESET_OPTIONS_KEY,
    EnvContract,
    current_workflow_edition,
    trial_index,
)
from rlmesh._metadata import sanitize_metadata
from rlmesh._remote.options import ServeOptions
from rlmesh._rlmesh import Cancelled, EnvironmentException, ProtocolException, RLMeshException
from rlmesh._run.cancel import CancelToken
from rlmesh._run.hooks import FrameSources, RunContext, RunHooks, StepEvent
from rlmesh._run.methods import predict_seed
from rlmesh._run.options import Ray
from rlmesh._run.view import View
from rlmesh._version import __version__
from rlmesh._watch.recorder import Recorder
from rlmesh.adapters import AdapterResolutionError, ObservationRoles, Reader
from rlmesh.params import Param, ParamSpec, Variant, Vector
from rlmesh.results import (
    Comparison,
    EpisodeResult,
    RunResult,
    SuiteResult,
    TelemetryRow,
    compare,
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
    "compare",
    "current_workflow_edition",
    "describe",
    "describe_json",
    "numpy",
    "params",
    "predict_seed",
    "run",
    "run_async",
    "run_suite",
    "run_suite_async",
    "sanitize_metadata",
    "session",
    "spaces",
    "trial_index",
    "write_report",
]
