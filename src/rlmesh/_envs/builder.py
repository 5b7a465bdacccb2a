"""A factory with its keywords: all that is needed to build an env, here or in another process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Protocol, TypeGuard

import gymnasium

from rlmesh._data.arguments import whole_number
from rlmesh._data.frameworks import Framework
from rlmesh._envs.env import Env, is_env
from rlmesh._origin import source_file
from rlmesh._random_streams import RandomStreams
from rlmesh._runtime.owner_thread import PerObject
from rlmesh.adapters import ENV_METADATA_KEY
from rlmesh.params import ParamSpec, missing_keywords, validate

_prepared = PerObject(lambda name: list[bool]())


class SupportsMake(Protocol):
    """An EnvFactory, or anything else that can make an env."""

    # As a method, and not a property, so that type checkers accept a factory's class too.
    def make(self, *arguments: Any, **keywords: Any) -> object: ...


def is_factory(candidate: object) -> TypeGuard[SupportsMake]:
    """Whether it has a `make`. A factory's class counts, as well as its instances."""
    return callable(getattr(candidate, "make", None))


@dataclass(eq=False)
class EnvBuilder:
    """A factory and the keywords for its `make`. It can be sent to a worker, and built there."""

    factory: Any
    keywords: Mapping[str, Any] = field(default_factory=dict)
    num_envs: int = 1
    vectorization_mode: str | None = None
    """Gathers the envs into one Gymnasium vector env. Without it, a server makes them lanes."""
    served_here: bool = False
    """Whether the thread that builds the first env is about to serve it."""
    autoreset: str | None = None
    """The mode of a vector env that does not declare one."""
    is_on_worker: ClassVar[bool] = False
    """Whether it builds the env of one of a run's many workers."""

    def __post_init__(self) -> None:
        whole_number("num_envs", self.num_envs, 1)
        if self.vectorization_mode not in (None, "sync", "async"):
            mode = self.vectorization_mode
            raise ValueError(f'vectorization_mode must be "sync", "async" or None, got {mode!r}')
        self._make: Callable[[], object] | None = None
        self._instance: Any = None
        self.home = source_file(self.maker)
        """The file that defines the factory, whose git state goes into the fingerprint."""

    @property
    def maker(self) -> object:
        """The user's own factory, or the function that stands in for one."""
        return self.factory.make if isinstance(self.factory, SimpleNamespace) else self.factory

    @classmethod
    def of(cls, factory: object, autoreset: str | None = None) -> EnvBuilder:
        """A builder for this factory, which may be a builder already."""
        builder = factory if isinstance(factory, EnvBuilder) else cls(factory)
        return builder if autoreset is None else replace(builder, autoreset=autoreset)

    @property
    def instance(self) -> Any:
        """The factory or, if that is a class, the one instance of it that makes the envs."""
        if self._instance is None:
            self._instance = self.factory() if isinstance(self.factory, type) else self.factory
        return self._instance

    def with_params(self, params: Mapping[str, Any]) -> EnvBuilder:
        """A builder with more keywords. It shares the instance, so that is prepared only once."""
        builder = replace(self, keywords={**self.keywords, **params})
        builder._instance, builder.home = self.instance, self.home
        return builder

    @property
    def _spec(self) -> ParamSpec | None:
        params = getattr(self.instance, "params", None)
        return params if isinstance(params, ParamSpec) else None

    @property
    def lacks_keywords(self) -> bool:
        """Whether `make` requires a keyword that this builder does not have."""
        try:
            return bool(missing_keywords(self._spec, self.instance.make, self.keywords))
        except ValueError:  # it has no signature
            return False

    @property
    def lanes(self) -> int:
        """How many separate envs a server builds from it."""
        return 1 if self.vectorization_mode else self.num_envs

    @property
    def framework(self) -> str | None:
        """The name of the framework in which the factory says that its envs take actions."""
        return getattr(self.factory, "_rlmesh_framework", None)

    def _make_one(self) -> Any:
        """Make one env. The first call also checks the keywords, and prepares the factory."""
        if self._make is None:
            factory = self.instance
            keywords = validate(self._spec, factory.make, self.keywords)
            if hasattr(factory, "prepare") and not _prepared(factory):
                factory.prepare()
                _prepared(factory).append(True)
            self._make = functools.partial(factory.make, **keywords)
        if not is_env(env := self._make()):
            raise TypeError(f"make() must return an env with reset() and step(), got {env!r}")
        return env

    def make(self) -> Any:
        """The env as its factory makes it, or a Gymnasium vector env of `num_envs` such."""
        if self.vectorization_mode is None:
            return self._make_one()
        vector: gymnasium.vector.VectorEnv[Any, Any, Any]
        if self.vectorization_mode == "sync":
            vector = gymnasium.vector.SyncVectorEnv([self._make_one] * self.num_envs)
        else:  # a fork of a process that serves gRPC may crash
            single = EnvBuilder(self.factory, self.keywords)
            vector = gymnasium.vector.AsyncVectorEnv([single.make] * self.num_envs, context="spawn")
        vector.metadata = {k: v for k, v in vector.metadata.items() if k != ENV_METADATA_KEY}
        return vector

    def build(self, framework: Framework | None = None, *, fixed: bool = False) -> Env:
        """Make the env, and wrap it as an Env.

        With `fixed`, it gets its actions in `framework`, whatever its factory or its observations
        say.
        """
        env = self.make()
        try:
            framework = framework if fixed else Framework.of(self.framework)
            return Env(env, framework, fixed=fixed, autoreset=self.autoreset)
        except BaseException:
            if hasattr(env, "close"):
                env.close()
            raise

    def build_for_run(self) -> Env:
        """As `build`, but what it draws from the global random generators is the same anywhere."""
        return RandomStreams([self.maker]).new(0).call(EnvBuilder.build, self)
