"""The types of the Join stream's messages, as a `Table` decodes them.

Each class has the name of a message in proto/, which says what the fields mean. It lists only the
fields that rlmesh reads, and a test checks those against the schema. Of the arms of a request or a
response, only the one that `kind` names is set. A message to be encoded is a plain dict.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

Data = bytes | memoryview
"""Bytes that have been received, or a buffer of them in the sender's shared memory."""
Fields = dict[str, Any]
"""A message to be encoded, by field name. A field that is None is left out."""


class Request(Protocol):
    """What a server knows of any request that it has not yet answered."""

    kind: str | None
    received: int
    """When it arrived, by `time.perf_counter_ns`. The server adds this."""


class JoinRequest(Request, Protocol):
    """What the requests of both services have."""

    request_id: str


class JoinResponse(Protocol):
    """What the responses of both services have."""

    kind: str | None
    request_id: str
    user_ns: int | None


# The env service


class ConfigureEnvRequest(Protocol):
    """Chooses the edition, the extensions and the variant of a session."""

    selected_workflow_edition: str
    extensions: Sequence[str]
    validation_policy: str
    view: str
    variant: str


class ResetRequest(Protocol):
    """Starts an episode on some lanes."""

    env_indices: Sequence[int]
    episode_ids: Sequence[str]
    seeds: Sequence[int]
    exact_seeds: Data | None
    options: Data | None
    through_view: bool


class StepRequest(Protocol):
    """Plays an action on some lanes, and on a single lane perhaps more after it."""

    env_indices: Sequence[int]
    episode_ids: Sequence[str]
    action: Data | None
    further_actions: Sequence[Data]
    every_observation: bool
    stop_on_success: bool
    unread: Sequence[str]
    earlier: list[Fields]
    """The replies to its steps before the last. The server adds this."""


class RenderRequest(Protocol):
    """Asks for one lane's frame."""

    env_indices: Sequence[int]


class EnvRequest(JoinRequest, Protocol):
    """The env service's JoinRequest."""

    configure: ConfigureEnvRequest
    step: StepRequest


class ConfigureEnvResponse(Protocol):
    """The extensions that the server agrees to, and any variant that it has picked."""

    extensions: Sequence[str]
    picked_variant: str


class ResetResponse(Protocol):
    """The first observation and info of the lanes that were reset."""

    observation: Data | None
    infos: Data | None
    start_digest: str


class StepResponse(Protocol):
    """The outcome of one step, with a reward and a byte of each mask for each lane."""

    observation: Data | None
    infos: Data | None
    rewards: Sequence[float]
    terminated_mask: Data
    truncated_mask: Data


class RenderResponse(Protocol):
    """A frame as a PNG or, for rlmesh's own clients, just as `render` gave it."""

    frame: Data | None
    format: int
    exact: Data | None


class EnvError(Protocol):
    """Why a request to an env server failed."""

    code: int
    message: str
    is_recoverable: bool
    debug_info: str


class EnvResponse(JoinResponse, Protocol):
    """The env service's JoinResponse."""

    configure: ConfigureEnvResponse
    reset: ResetResponse
    step: StepResponse
    render: RenderResponse
    error: EnvError
    advisories: Sequence[str]
    earlier_steps: Sequence[StepResponse]


# The model service


class AdapterContext(Protocol):
    """Says which of a client's envs a request is about."""

    env_id: str


class ResolveAdapterRequest(Protocol):
    """Tells a model server about an env, before any prediction for it."""

    context: AdapterContext | None
    env_spec: Data | None
    selected_workflow_edition: str
    execution_horizon: int
    delivers_history: bool
    extensions: Sequence[str]
    instruction: str | None


class EpisodeInfo(Protocol):
    """Says to which episode a row of an observation belongs."""

    episode_id: str
    seed: int | None
    unsigned_seed: bool
    info: Data | None


class ObservationHistoryFrame(Protocol):
    """The observation of a step that was played from a chunk, for a model that must see it."""

    observation: Data | None
    episode_info: Sequence[EpisodeInfo]
    step: int


class PredictRequest(Protocol):
    """Asks for actions, for each episode that has a row in the observation."""

    context: AdapterContext | None
    observation: Data | None
    episode_info: Sequence[EpisodeInfo]
    history: Sequence[ObservationHistoryFrame]
    step: int | None
    prefetches: bool


class GroupedPredictRequest(Protocol):
    """Several predictions, perhaps for different envs, in one message."""

    groups: Sequence[PredictRequest]


class ResetAdapterRequest(Protocol):
    """Ends some episodes of an env, or all if it names none."""

    context: AdapterContext | None
    episode_ids: Sequence[str]


class ReleaseAdapterRequest(Protocol):
    """Ends an env's episodes, and has the server forget the env."""

    context: AdapterContext | None


class Advisory(Protocol):
    """A warning about the adapter, for the client to show."""

    severity: str
    message: str


class ResolveAdapterResponse(Protocol):
    """What a model server needs of the client, and can do, for one env."""

    native_chunk: int | None
    history: object
    extensions: Sequence[str]
    advisories: Sequence[Advisory]
    chunked: bool
    wants_info: bool
    max_episodes: int
    description: str
    view: str
    images: str
    execution_horizon: int
    predicts_chunks: bool
    batches: bool
    unproven: bool
    reads: str


class PredictResponse(Protocol):
    """The encoded action of each step in a chunk."""

    actions: Sequence[Data]
    max_episodes: int


class ModelError(Protocol):
    """Why a request to a model server failed."""

    code: int
    message: str
    debug_info: str
    play_again: bool
    one_at_a_time: bool


class ModelResponse(JoinResponse, Protocol):
    """The model service's JoinResponse."""

    resolve_adapter: ResolveAdapterResponse
    predict: PredictResponse
    error: ModelError
