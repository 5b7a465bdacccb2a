"""What a model is, for a saved run to know it again."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from rlmesh._identity.digests import path_digest
from rlmesh._identity.provenance import ContentReader, Facts, plain, source_digest
from rlmesh._identity.tree import Parameters, text_digest
from rlmesh._models.core import (
    ModelCore,
    checkpoint_of,
    overridden,
    source_of,
    state_of,
)
from rlmesh._models.methods import NAMES
from rlmesh._origin import qualified_name

# These say how a model is run, and not what it is.
_NOT_CONTENT = ("_rlmesh_state", "device", "stateless", "execution_horizon")


def code_digest(model: object) -> str | None:
    """The digest of a model's source files: the same for a class, its builder and its instances."""
    source = source_of(model)
    return source_digest([source, *filter(None, (overridden(source, name) for name in NAMES))])


def identity_of(model: ModelCore) -> Facts:
    """The model's name, parameters and checkpoint, as plain data."""
    state = state_of(model)
    return {
        "name": qualified_name(source_of(model)),
        "source_digest": code_digest(model),
        "parameters": state.parameters,
        "checkpoint": checkpoint_of(model),
        "chunk_start": int(model.chunk_start),
        "ensemble_decay": plain(model.ensemble_decay),
    }


def content_reader(model: ModelCore) -> ContentReader:
    """A function that takes digests of the model's code and weights as they are at the time."""
    state = state_of(model)
    named = (*state.parameters.values(), checkpoint_of(model))
    for stamp in (one for one in named if isinstance(one, dict) and "modified_ns" in one):
        if stamp["path"] not in state.files:
            intact = plain(stamp["path"]) == stamp  # else it no longer holds what was loaded
            digest = path_digest(stamp["path"]) if intact else text_digest(repr(stamp))
            state.files[stamp["path"]] = digest

    def roots() -> dict[str, Any]:
        own = {name: x for name, x in vars(model).items() if name not in _NOT_CONTENT}
        return {
            "parameters": Parameters(state.given | {"checkpoint": model.checkpoint}),
            "policy": getattr(state.policy, "_rlmesh_wraps", state.policy),
            "predict": state.function,
            "class": type(model),
            "self": SimpleNamespace(**own),
        }

    return ContentReader(roots, files=state.files)
