"""The addresses at which servers listen, and how users write them."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote, unquote

from rlmesh._secrets import redact

Transport = Literal["tcp", "unix"]
_FORMS = "tcp://host:port, host:port, a port, tls://host:port or unix:///path"
_NETWORK = re.compile(r"(?:(tcp|http|tls)://)?(?:(\[[\w:.%]+\]|[\w.-]*):)?([0-9]{1,5})/?")
_WEB = re.compile(r"ws(s?)://(\[[^]]*\]|[^:/]*)(:[^/]*)?(.*)")
_SPECIAL_IN_PATH = re.compile(r"[#?]|%(?=[0-9A-Fa-f]{2})")
_LONGEST_PATH = 103  # macOS's limit; Linux allows 107


def _escaped(path: str) -> str:
    """A socket's path as part of a URL, which is how both gRPC and `Address.parse` read it."""
    return _SPECIAL_IN_PATH.sub(lambda found: quote(found[0]), path)


@dataclass(frozen=True, slots=True)
class Address:
    """A host and a port, or else the path of a Unix socket. Port 0 asks for any free one."""

    host: str = "127.0.0.1"
    port: int = 0
    path: str | None = None
    tls: bool = False
    variant: str | None = None
    """Which of an env server's variants a client wants. It is written last, after a `#`."""

    @classmethod
    def parse(cls, text: str) -> Address:
        """Read an address. All that follows its first `#` is the variant's id, just as it is."""
        place, mark, name = text.partition("#")
        if mark and not name:
            raise ValueError(f"{redact(text)!r} names no variant; put its id after the #")
        place, variant = place.strip(), name or None
        if place.startswith("unix:") and (path := place.removeprefix("unix:").removeprefix("//")):
            path = os.path.abspath(unquote(path))
            if len(os.fsencode(path)) > _LONGEST_PATH:
                raise ValueError(f"a Unix socket's path may have {_LONGEST_PATH} bytes: {path!r}")
            return cls(path=path, variant=variant)
        if not (found := _NETWORK.fullmatch(place)) or int(found[3]) > 65535:
            raise ValueError(f"{redact(text.strip())!r} is not an address; write {_FORMS}")
        host = (found[2] or "127.0.0.1").strip("[]")
        return cls(host, int(found[3]), tls=found[1] == "tls", variant=variant)

    @classmethod
    def of(
        cls,
        address: object,
        host: str | None = None,
        port: int | None = None,
        path: str | os.PathLike[str] | None = None,
        transport: str | None = None,
    ) -> Address:
        """Build one from the arguments that servers and handles share."""
        if address is not None:
            if any(part is not None for part in (host, port, path, transport)):
                raise ValueError("address cannot be combined with host, port, path or transport")
            return cls.parse(str(address))
        if transport not in (None, "tcp", "unix"):
            raise ValueError(f'transport must be "tcp" or "unix", got {transport!r}')
        if path is None:
            if transport == "unix":
                raise ValueError('transport="unix" needs a path')
            host = (host or "127.0.0.1").strip("[]")
            return cls.parse(f"{f'[{host}]' if ':' in host else host}:{port or 0}")
        if host is not None or port is not None or transport == "tcp":
            raise ValueError('path cannot be combined with host, port or transport="tcp"')
        return cls.parse(f"unix://{_escaped(os.fspath(path))}")

    def refuse_variant(self, owner: str) -> None:
        """Raise if it names a variant. `owner` says whose address it is, such as "a model"."""
        if self.variant is not None:
            hint = ", or write %23 for a # in the socket's path" if self.path else ""
            raise ValueError(
                f"{self} names a variant, which only an env's client can do, and not {owner}; "
                f"leave out {'#' + self.variant!r}{hint}"
            )

    @property
    def target(self) -> str:
        """The address as gRPC spells it."""
        if self.path is not None:
            return f"unix:{_escaped(self.path)}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        if self.path is not None or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        variant = "" if self.variant is None else f"#{self.variant}"
        if self.path is not None:
            return f"unix://{_escaped(self.path)}{variant}"
        return f"{'tls' if self.tls else 'tcp'}://{self.target}{variant}"


@dataclass(frozen=True, slots=True)
class WebAddress:
    """A `ws://` or `wss://` address, at which an openpi server listens."""

    server: Address
    path: str = ""

    @classmethod
    def parse(cls, text: object) -> WebAddress | None:
        """Returns None if `text` is some other kind of address."""
        place, mark, variant = str(text).strip().partition("#")
        if not (found := _WEB.fullmatch(place)):
            return None
        port = found[3] or (":443" if found[1] else ":80")
        server = Address.parse(f"{'tls' if found[1] else 'tcp'}://{found[2]}{port}{mark}{variant}")
        server.refuse_variant("a model")
        return cls(server, found[4])

    def __str__(self) -> str:
        return f"{'wss' if self.server.tls else 'ws'}://{self.server.target}{self.path}"
