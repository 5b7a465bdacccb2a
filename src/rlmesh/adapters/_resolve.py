"""Pairs an env's tags with a model's spec, or with the roles that someone wants to read.

All that can be known to fail, fails here.
"""

import pkgutil
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

from gymnasium.spaces import Space

from rlmesh._core.leaf import Episode
from rlmesh._data.contract import metadata_of
from rlmesh._data.values import Observation, value_leaves
from rlmesh.adapters._adapter import Adapter
from rlmesh.adapters._binding import ResolveContext, no_counterpart
from rlmesh.adapters._compile import compile_payload
from rlmesh.adapters._declaration import Keys, path_name
from rlmesh.adapters._documents import (
    EnvTags,
    ModelSpec,
    check_spec_format,
    check_tags_format,
    metadata_entry,
    read_env_tags,
    read_observation_tags,
)
from rlmesh.adapters._format import check_tree
from rlmesh.adapters._inputs import (
    Concat,
    Custom,
    Image,
    ModelLeaf,
    ObsTransform,
    State,
    Text,
    parts_of,
)
from rlmesh.adapters._offers import Offers, actuator_offers, env_actuator_offers, observation_offers
from rlmesh.adapters._plan import (
    AdapterResolutionError,
    Advisory,
    AdvisoryLog,
    CustomPlan,
    LeafPlan,
    Plan,
    TextPlan,
)
from rlmesh.adapters._resolve_action import plan_action
from rlmesh.adapters._resolve_image import plan_image
from rlmesh.adapters._resolve_state import plan_state
from rlmesh.adapters._vocabulary import ENV_METADATA_KEY, is_ad_hoc

EnvT = TypeVar("EnvT")
ReadItem: TypeAlias = str | Image | State | Text


class ContractLike(Protocol):
    """What an env says of itself. A Gymnasium env is one, and so is an EnvContract."""

    @property
    def metadata(self) -> Mapping[str, Any] | None: ...
    @property
    def observation_space(self) -> Space[Any]: ...
    @property
    def action_space(self) -> Space[Any]: ...


def resolve(
    env_tags: EnvTags,
    observation_space: Space[Any],
    action_space: Space[Any],
    model_spec: ModelSpec,
    *,
    trust_entrypoints: bool = False,
    check_inverse: bool = True,
    instruction: str | None = None,
) -> Adapter:
    """An adapter between this env and this model. `instruction` replaces every Text input."""
    for name, value, kind in (
        ("env_tags", env_tags, EnvTags),
        ("model_spec", model_spec, ModelSpec),
    ):
        if not isinstance(value, kind):
            raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")
    if instruction is not None and not isinstance(instruction, str):
        raise TypeError(f"instruction must be a string, got {type(instruction).__name__}")
    with as_resolution_error():
        check_tags_format(env_tags)
        check_spec_format(model_spec)
    notes = AdvisoryLog()
    context = ResolveContext(
        offers=observation_offers(env_tags.observation, observation_space, notes),
        notes=notes,
        outputs=list(actuator_offers(model_spec.output, "model")),
        instruction=instruction,
        trust_entrypoints=trust_entrypoints,
        check_inverse=check_inverse,
    )
    driven = env_actuator_offers(env_tags.action, action_space, notes)
    inputs = tuple(plan_input(keys, leaf, context) for keys, leaf in value_leaves(model_spec.input))
    action = plan_action(env_tags.action, driven, model_spec.output, context)
    offered = {offer.tag.role for offer in (*context.offers.all(), *driven)}
    for role in dict.fromkeys(_roles(model_spec)):
        if role is not None and is_ad_hoc(role) and role not in offered:
            notes.info(
                f"the model has the unregistered role {role!r}, which the env lacks; a typo?"
            )
    return Adapter(Plan(inputs=inputs, action=action, advisories=tuple(notes)))


def resolve_from_contract(
    contract: ContractLike,
    model_spec: ModelSpec,
    *,
    trust_entrypoints: bool = False,
    check_inverse: bool = True,
    instruction: str | None = None,
) -> Adapter:
    """As `resolve`, with the tags that `tag` left in the env's metadata."""
    with as_resolution_error():
        tags = read_env_tags(tags_entry(contract), keep_unknown=True)
    return resolve(
        tags,
        contract.observation_space,
        contract.action_space,
        model_spec,
        trust_entrypoints=trust_entrypoints,
        check_inverse=check_inverse,
        instruction=instruction,
    )


def check_tags(
    tags: EnvTags, observation_space: Space[Any], action_space: Space[Any]
) -> list[Advisory]:
    """Raise AdapterResolutionError unless the tags fit the spaces. Returns their advisories."""
    with as_resolution_error():
        check_tags_format(tags)
    notes = AdvisoryLog()
    observation_offers(tags.observation, observation_space, notes)
    env_actuator_offers(tags.action, action_space, notes)
    return list(notes)


def tag(env: EnvT, tags: EnvTags, *, validate: bool = True) -> EnvT:
    """Put `tags` in the env's metadata, where sessions and servers look, and return the env."""
    target: Any = env
    if validate:
        if any(getattr(env, name, None) is None for name in ("observation_space", "action_space")):
            raise AdapterResolutionError(
                f"{type(env).__name__} needs an observation_space and an action_space to check "
                "its tags against; add them, or pass validate=False"
            )
        for advisory in check_tags(tags, target.observation_space, target.action_space):
            warnings.warn(advisory.message, UserWarning, stacklevel=2)
    # A copy, since Gymnasium envs share one metadata dict across their class.
    target.metadata = metadata_of(env) | tags.to_metadata()
    return env


def tags_entry(contract: ContractLike) -> Mapping[str, Any]:
    """The env's tags as its metadata holds them, not yet parsed. Raises if it has none."""
    entry = metadata_entry(contract.metadata, ENV_METADATA_KEY)
    if entry is None:
        raise AdapterResolutionError(
            "env contract carries no adapter tags; add them with rlmesh.adapters.tag(env, tags)"
        )
    return entry


@contextmanager
def as_resolution_error() -> Iterator[None]:
    """Turn the ValueError of a malformed declaration into an AdapterResolutionError."""
    try:
        yield
    except ValueError as error:
        raise AdapterResolutionError(str(error)) from None


def plan_input(keys: Keys, leaf: ModelLeaf, context: ResolveContext) -> LeafPlan:
    """Plan one leaf of a model's input, whatever its kind."""
    what = f"model input {path_name(keys)!r}"
    if isinstance(leaf, Image):
        return plan_image(what, keys, leaf, context)
    if isinstance(leaf, Text):
        return _plan_text(what, keys, leaf, context)
    if isinstance(leaf, Custom):
        return CustomPlan(
            keys, leaf.transform or _import_entrypoint(what, str(leaf.entrypoint), context)
        )
    return plan_state(what, keys, leaf, context)


def _roles(spec: ModelSpec) -> Iterator[str | None]:
    for _, leaf in value_leaves(spec.input):
        for part in parts_of(leaf) if isinstance(leaf, Concat) else [leaf]:
            yield part.role if isinstance(part, Image | State | Text) else None
    yield from (actuator.role for actuator in spec.output.components)


def _plan_text(what: str, keys: Keys, text: Text, context: ResolveContext) -> TextPlan:
    source, fill = None, context.instruction
    if fill is None:
        offer, fill = context.find_offer(what, text, context.offers.texts), text.fill
        if offer is None and fill is None:
            fix = "Tag such a leaf, give the input a fill, or pass instruction="
            raise no_counterpart(what, text, context.offers.texts, "text roles", fix)
        source = offer.source if offer else None
    return TextPlan(
        keys, role=text.role, source=source, fill=fill, as_list=text.container == "list"
    )


def _import_entrypoint(what: str, entrypoint: str, context: ResolveContext) -> ObsTransform:
    if not context.trust_entrypoints:
        raise AdapterResolutionError(
            f"{what} would import and run {entrypoint!r}; pass trust_entrypoints=True to allow it"
        )
    if not all(entrypoint.partition(":")):
        raise AdapterResolutionError(f'{what} needs a "module:callable", got {entrypoint!r}')
    transform: ObsTransform = pkgutil.resolve_name(entrypoint)
    if not callable(transform):
        raise AdapterResolutionError(f"{what} names {entrypoint!r}, which is not callable")
    return transform


class Reader:
    """Reads values out of an observation by role, for hooks, viewers and scripted policies.

    Called with an observation, it gives `{role: value}`. It keeps nothing between calls.
    """

    def __init__(self, plans: dict[str, LeafPlan]) -> None:
        self.roles = tuple(plans)
        self._kernel, self._episode = compile_payload(list(plans.values())), Episode()

    def __call__(self, observation: Observation) -> dict[str, Any]:
        values = self._kernel.transform(self._episode, observation)
        return {role: values[role] for role in self.roles if role in values}

    def __repr__(self) -> str:
        return f"Reader{self.roles}"


def resolve_reader(contract: ContractLike, *items: ReadItem) -> Reader:
    """A Reader of these items from this env's observations.

    An item that is a bare role keeps the env's layout and encoding, and is upright. One that is an
    Image, a State or a Text is converted as it says.
    """
    if not items:
        raise TypeError("a reader needs at least one role or input leaf")
    notes = AdvisoryLog()
    with as_resolution_error():
        tags = read_observation_tags(tags_entry(contract))
    offers = observation_offers(tags, contract.observation_space, notes)
    context = ResolveContext(offers=offers, notes=notes, substitute_camera=False)
    plans = {}
    for item in items:
        leaf = _native_leaf(item, offers) if isinstance(item, str) else item
        if not isinstance(leaf, Image | State | Text):
            raise TypeError(f"can read a role, an Image, a State or a Text, got {item!r}")
        with as_resolution_error():
            check_tree(leaf, "read item")
        if leaf.role in plans:
            raise AdapterResolutionError(f"role {leaf.role!r} is read twice; use a second reader")
        is_stacked = isinstance(leaf, Image) and leaf.stack > 1
        if is_stacked or (isinstance(leaf, State) and leaf.source == "action"):
            raise AdapterResolutionError(
                f"cannot read {leaf.role!r} from earlier steps; a reader sees one observation"
            )
        plans[leaf.role] = plan_input((leaf.role,), leaf, context)
    return Reader(plans)


def paths_of_roles(contract: ContractLike, roles: Collection[str]) -> set[Keys]:
    """Where the env's observations hold anything with one of these roles."""
    with as_resolution_error():
        tags = read_observation_tags(tags_entry(contract))
    offers = observation_offers(tags, contract.observation_space, AdvisoryLog())
    images = [one.source for one in offers.images if one.tag.role in roles]
    states = [one.source.source for one in offers.states if one.tag.role in roles]
    return {source.keys for source in (*images, *states) if source is not None}


def _native_leaf(role: str, offers: Offers) -> Image | State | Text:
    """The input that reads a role in the env's own layout or encoding."""
    # A leaf with no part is the one that binds; failing that, there must be only one.
    for image in sorted(offers.images, key=lambda offer: offer.tag.part is not None):
        if image.tag.role == role:
            return Image(role, layout=image.tag.layout)
    for state in sorted(offers.states, key=lambda offer: offer.tag.part is not None):
        if state.tag.role == role:
            return State(role, state.tag.encoding)
    if any(text.tag.role == role for text in offers.texts):
        return Text(role)
    raise no_counterpart("the read", Text(role), offers.all(), "roles", "Read one of those")
