"""What a policy loader is, and how the object that it finds becomes a model."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Protocol, runtime_checkable

from rlmesh._api.model import Model, RemoteModel
from rlmesh._models.core import RANDOM_SAMPLE, ModelBuilder
from rlmesh._rlmesh import TargetError
from rlmesh._targets.models import ModelLike


@runtime_checkable
class Loader(Protocol):
    """Loads one kind of policy. A module that has these two functions is a Loader."""

    def accepts(self, word: str) -> bool:
        """Whether `word` names a policy of this kind. Any word may be asked, so it is cheap."""

    def load(self, word: str, keywords: Mapping[str, object]) -> object:
        """Load the policy that `word` names, with the keywords of `--model-kwargs`.

        The result is a Model, a Model subclass, a RemoteModel, or anything that `Model` can wrap.
        """


def refuse_keywords(word: str, keywords: Mapping[str, object]) -> None:
    """Raise if there are keywords, for a policy that has no use for any."""
    if keywords:
        raise TargetError(f"only a Model subclass takes keywords, and {word} is not one")


def as_model(
    found: object, word: str, keywords: Mapping[str, object], *, lazily: bool = False
) -> ModelLike:
    """Build or wrap `found`, the object that `word` names, so that a run can take it.

    With `lazily`, a class is left unbuilt, for a run that builds it elsewhere or more than once.
    """
    if not (isinstance(found, type) and issubclass(found, Model)):
        refuse_keywords(word, keywords)
    if isinstance(found, type):
        found = ModelBuilder(found, partial(_build, found, keywords))
    if isinstance(found, ModelBuilder):
        return found if lazily else found()
    if found is RANDOM_SAMPLE or isinstance(found, Model | RemoteModel):
        return found
    return Model(found)


def _build(kind: type, keywords: Mapping[str, object]) -> Model:
    return kind.from_config(**keywords) if issubclass(kind, Model) else Model(kind)
