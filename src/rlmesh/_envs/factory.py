"""EnvFactory: how to build an env, for whoever needs one and on whichever thread."""

from __future__ import annotations

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rlmesh._data.contract import (
    ENV_RESET_OPTIONS_KEY,
    REPEATABLE_KEY,
    SUCCESS_RULE_KEY,
    metadata_of,
)
from rlmesh._envs.success import SuccessRule, check_success_rule
from rlmesh.adapters import ENV_BRANCH_METADATA_KEY, EnvTags
from rlmesh.params import ParamSpec, keywords_of

_MAX_TAG_BRANCHES = 8


class FactoryCore(ABC):
    """The part of EnvFactory that declares and makes envs. EnvFactory adds serving to it."""

    tags: EnvTags | None = None
    success: ClassVar[SuccessRule | None] = None
    """The benchmark's own rule: "final", "any" or, for local runs, a function."""
    repeatable: ClassVar[bool] = False
    """Whether an episode's seed, trial and actions decide it exactly, whatever came before it."""
    params: ClassVar[ParamSpec | None] = None
    reset_options: ClassVar[Sequence[str]] = ()
    """The options that the env's reset wants, such as "trial_index"."""
    tag_params: ClassVar[Sequence[str]] = ()
    """The params whose values select the tags, through `tags_for`."""
    workflow_edition: ClassVar[str | None] = None

    _rlmesh_framework: ClassVar[str] = "numpy"

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        check_success_rule(cls.success)
        for name in ("reset_options", "tag_params"):
            if isinstance(getattr(cls, name), str):
                raise TypeError(f"{cls.__name__}.{name} must be a tuple of names, not one string")
        if getattr(cls.make, "__isabstractmethod__", False):
            return
        if not hasattr(cls.make, "publishes"):
            cls.make = _publishing(cls.make)  # type: ignore[method-assign]
        if cls.tag_params:
            _check_tag_params(cls)

    @abstractmethod
    def make(self) -> Any:
        """Build an env. It may take keywords, which `params` describes."""

    def prepare(self) -> None:  # noqa: B027
        """Runs once, before the first `make`."""

    def close(self) -> None:  # noqa: B027
        """Undo `prepare`. It is yours to call."""

    @classmethod
    def tags_for(cls, **values: Any) -> EnvTags | None:
        """The tags of an env that is made with these values of `tag_params`."""
        return cls.tags


def _publishing(make: Callable[..., Any]) -> Any:
    """Wrap `make` so that it also leaves what the factory declares in the env's metadata."""

    @functools.wraps(make)
    def publish(self: FactoryCore, *arguments: Any, **keywords: Any) -> Any:
        env = make(self, *arguments, **keywords)
        if type(self).make is not publish:  # a subclass's make called us, and will publish
            return env
        tags, declared = self.tags, dict[str, Any]()
        if self.tag_params:
            bound = inspect.signature(make).bind(self, *arguments, **keywords)
            bound.apply_defaults()
            branch = {name: bound.arguments[name] for name in self.tag_params}
            tags, declared[ENV_BRANCH_METADATA_KEY] = self.tags_for(**branch), branch
        if tags is not None:
            declared |= tags.to_metadata()
        if self.reset_options:
            declared[ENV_RESET_OPTIONS_KEY] = list(self.reset_options)
        if self.repeatable:
            declared[REPEATABLE_KEY] = True
        if (rule := vars(self).get("success", type(self).success)) is not None:
            declared[SUCCESS_RULE_KEY] = rule
        if declared and env is not None:
            # A copy, since Gymnasium envs share one metadata dict across their class.
            env.metadata = metadata_of(env) | declared
        return env

    vars(publish)["publishes"] = True
    return publish


def _check_tag_params(cls: type[FactoryCore]) -> None:
    """Raise TypeError unless `tag_params` choose among a few tags, with `tags` as the default."""
    params = cls.params.params if cls.params else ()
    declared = {param.name: param.choices or () for param in params}
    keywords = keywords_of(cls.make)
    for name in cls.tag_params:
        if not declared.get(name):
            raise TypeError(f"{cls.__name__}.tag_params: {name!r} must be a Param with choices")
        if name not in keywords or keywords[name].default not in declared[name]:
            raise TypeError(
                f"{cls.__name__}.tag_params: {name!r} needs a default in make(), among its choices"
            )
    choices = [declared[name] for name in cls.tag_params]
    if (count := math.prod(map(len, choices))) > _MAX_TAG_BRANCHES:
        raise TypeError(
            f"{cls.__name__}.tag_params has {count} combinations, over {_MAX_TAG_BRANCHES}"
        )
    if inspect.getattr_static(cls, "tags_for") is vars(FactoryCore)["tags_for"]:
        raise TypeError(f"{cls.__name__} sets tag_params, so it must define tags_for()")
    defaults = {name: keywords[name].default for name in cls.tag_params}
    if cls.tags_for(**defaults) != cls.tags:
        raise TypeError(f"{cls.__name__}.tags must equal tags_for() of the defaults, {defaults}")
