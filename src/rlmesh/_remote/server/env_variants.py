"""Which of a factory's variants its server offers, and how each is built."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rlmesh._data.values import sanitize
from rlmesh._envs.builder import EnvBuilder
from rlmesh._remote.server.session import RequestError
from rlmesh._remote.wire.variants import write_variant
from rlmesh._rlmesh import unknown_name
from rlmesh._runtime.future import is_failure
from rlmesh._secrets import remember
from rlmesh.params import variants_of

_log = logging.getLogger("rlmesh")


@dataclass(frozen=True, slots=True)
class OfferedVariant:
    """A variant that clients can choose."""

    builder: EnvBuilder
    message: Any
    """The protobuf message that lists it."""


class FactoryVariants:
    """The variants of a served factory whose params agree with the operator's keywords.

    The factory is asked once, and only when they are first needed, so a server whose clients name
    none runs none of that code.
    """

    def __init__(self, builder: EnvBuilder | None) -> None:
        """`builder` has the operator's keywords. A server of env objects has none."""
        declares = (
            builder and not builder.is_on_worker and hasattr(builder.factory, "enumerate_variants")
        )
        self._builder = builder
        self._offered: dict[str, OfferedVariant] | None = None if declares else {}
        self._why_none = "it does not serve a factory that has enumerate_variants()"
        self._lock = threading.Lock()

    def offered(self) -> Mapping[str, OfferedVariant]:
        """The variants by their ids. There are none if the factory fails to list them."""
        with self._lock:
            if self._offered is None:
                self._offered = self._enumerate()
            return self._offered

    def _enumerate(self) -> dict[str, OfferedVariant]:
        builder = self._builder
        assert builder is not None
        try:
            declared = variants_of(builder.instance)
            for variant in declared:
                remember(variant.params)
            self._why_none = (
                f"none agrees with the values that it was given for {list(builder.keywords)}"
                if declared
                else "its enumerate_variants() gives none"
            )
            return {
                variant.id: OfferedVariant(
                    builder.with_params(variant.params), write_variant(variant)
                )
                for variant in declared
                if _agree(variant.params, builder.keywords)
            }
        except BaseException as error:
            if not is_failure(error):
                raise
            self._why_none = f"listing them failed with {type(error).__name__}: {error}"
            _log.warning("this server offers no variants, as listing them failed", exc_info=error)
            return {}

    def builder_of(self, name: str) -> EnvBuilder:
        """The builder of the variant that a client has named."""
        if not (offered := self.offered()):
            raise RequestError("INVALID_ACTION", f"the server offers no variants: {self._why_none}")
        if name not in offered:
            raise RequestError("INVALID_ACTION", unknown_name("variant on offer", name, offered))
        return offered[name].builder

    def default(self) -> tuple[EnvBuilder, str]:
        """The builder for clients that name no variant, and any id that they should be told of.

        It is the operator's own unless `make` needs more keywords, and then the first variant's.
        """
        assert self._builder is not None
        if self._offered == {} or not (self._builder.lacks_keywords and self.offered()):
            return self._builder, ""
        first, *others = self.offered()
        return self.builder_of(first), first if others else ""


def _agree(params: Mapping[str, object], keywords: Mapping[str, object]) -> bool:
    """Whether they differ in nothing that both set. JSON gives a list for a tuple or an array."""
    shared = params.keys() & keywords.keys()
    return all(sanitize(params[name], ()) == sanitize(keywords[name], ()) for name in shared)
