"""Reads values out of an observation by role, for hooks, viewers and scripted policies."""

from typing import Any, TypeAlias

from rlmesh._core.leaf import Episode
from rlmesh.adapters._binding import Context, no_counterpart
from rlmesh.adapters._compile import compile_payload
from rlmesh.adapters._documents import read_observation_tags
from rlmesh.adapters._errors import AdapterResolutionError, Notes
from rlmesh.adapters._format import check_tree
from rlmesh.adapters._image_input import Image
from rlmesh.adapters._inputs import State, Text
from rlmesh.adapters._offers import Offers, observation_offers
from rlmesh.adapters._plan import LeafPlan
from rlmesh.adapters._resolve import Contract, as_resolution_error, plan_input, tags_entry

ReadItem: TypeAlias = str | Image | State | Text


class Reader:
    """Called with an observation, gives `{role: value}`. It keeps nothing between calls."""

    def __init__(self, plans: dict[str, LeafPlan]) -> None:
        self.roles = tuple(plans)
        self._kernel, self._episode = compile_payload(list(plans.values())), Episode()

    def __call__(self, observation: Any) -> dict[str, Any]:
        values = self._kernel.transform(self._episode, observation)
        return {role: values[role] for role in self.roles if role in values}

    def __repr__(self) -> str:
        return f"Reader{self.roles}"


def resolve_reader(contract: Contract, *items: ReadItem) -> Reader:
    """A role keeps the env's layout and encoding, and is upright. A leaf converts as it says."""
    if not items:
        raise TypeError("a reader needs at least one role or input leaf")
    notes = Notes()
    with as_resolution_error():
        tags = read_observation_tags(tags_entry(contract))
    offers = observation_offers(tags, contract.observation_space, notes)
    context = Context(offers=offers, notes=notes, substitute_camera=False)
    plans = {}
    for item in items:
        leaf = _native_leaf(item, offers) if isinstance(item, str) else item
        if not isinstance(leaf, Image | State | Text):
            raise TypeError(f"can read a role, an Image, a State or a Text, got {item!r}")
        with as_resolution_error():
            check_tree(leaf, "read item")
        if leaf.role in plans:
            raise AdapterResolutionError(f"role {leaf.role!r} is read twice; use a second reader")
        if getattr(leaf, "stack", 1) > 1 or getattr(leaf, "source", None) == "action":
            raise AdapterResolutionError(
                f"cannot read {leaf.role!r} from earlier steps; a reader sees one observation"
            )
        plans[leaf.role] = plan_input((leaf.role,), leaf, context)
    return Reader(plans)


def _native_leaf(role: str, offers: Offers) -> Image | State | Text:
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
