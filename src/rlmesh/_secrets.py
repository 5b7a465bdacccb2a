"""Keeps passwords, keys and tokens out of everything that rlmesh saves, sends or prints.

A secret is recognised in three ways: by the name beside it, as in `api_key=...` or a header; by its
form, as with a password in a URL; and by its value. The last is for an error message that quotes a
secret alone, and covers the secrets in environment variables and in any data seen here before.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar, cast
from urllib.parse import quote, unquote

T = TypeVar("T")

REDACTED = "<redacted>"
_MIN_SECRET_LENGTH = 6  # a shorter value, such as "EMPTY", would be found in ordinary text

# These are matched against a name in snake case. Only its end counts, so `token_file` is no secret.
_SECRET_NAME = re.compile(
    r"((pass_?(word|wd|phrase|code)|secret|credential|cookie)s?|token|authori[sz]ation"
    r"|(^|_)(auth|bearer|jwt|creds|pwd)|(db|user|admin|smtp|proxy|ssh|redis)_?pass"
    r"|(api|access|auth|bearer|refresh)_?tokens"
    r"|(api|access|secret|private|auth|app|account|client|master|license|signing|encryption|ssh"
    r"|subscription|service|openai|anthropic|gemini|google|azure|aws|hf|wandb)_?key(s|_id)?"
    r")(_?(\d+|value|str|string|header))?$"
)
_NOT_SECRET = re.compile(
    r"(^|_)(max|min|num|n|per|new|next|last|first|start|end|stop|eos|bos|pad|unk|sep|cls|class|mask"
    r"|special|image|action|state|text|prompt|readout|cancel)_?token$|^(old_?)?pwd$"
)

_QUOTED = r"""b?(?P<quote>\\*["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|.))*)(?P=quote)"""
_NAME = re.compile(
    r"""(?<![\w-])(?:(?P<flag>--[\w-]+) (?!-)|(?P<name>[\w-]+)(?:\\*["']\]?)?(?:: ?|=| = ))"""
    r"""|[(\[]b?["'](?P<pair>[\w-]+)["'], ?(?=b?["'])"""
)
_VALUE = re.compile(
    rf"{_QUOTED}|(?!(?:None|True|False|null|true|false)\b)"
    r"(?P<bare>\[[^]\n]*\]|\([^)\n]*\)|\{[^}\n]*\}"
    r"""|(?:(?i:bearer|basic|token|api-key) )?[^\s,;&"')\]}]+(?:; [\w-]+=[^\s;]+)*)"""
)
_FORMS = [
    re.compile(form)
    for form in (
        r"""://[^\s/:@"']*:(?!\d+[/?,])(?P<secret>[^\s"'@]+(?:@[^\s/"'@,]*(?=@))*)@""",
        r"""(?:http|ws)s?://(?P<secret>[^\s/:@"']+)@""",
        r"""[?&](?i:key|sig|[\w-]*signature)=(?P<secret>[^\s&#"']+)""",
        r"\bBearer (?P<secret>[\w.~+/=-]{6,})",
        r"\b(?P<secret>(?:sk-|hf_|gh[opsu]_|github_pat_|AKIA|AIza)(?=[\w-]*[A-Z])[\w-]{16,})",
        r"PRIVATE KEY-----(?P<secret>[\w\s+/=\\]+)-----END",
    )
]

_known_secrets: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name[-100:])
    snake = "_".join(words).lower()
    return bool(_SECRET_NAME.search(snake) and not _NOT_SECRET.search(snake)) or name == "pwd"


def is_secret(name: object) -> bool:
    """Whether a parameter or a header of this name holds a secret, however it is spelt."""
    return isinstance(name, str) and _is_secret_name(name)


def redact(value: T) -> T:
    """The text, or nested plain data, with `REDACTED` in place of each secret. Keys stay."""
    if not isinstance(value, str):
        remember(value)
    ambient = {text for name, held in _environment() for text in _secrets_in(held, is_secret(name))}
    known = sorted(_known_secrets | ambient, key=len, reverse=True)
    return cast(T, _redacted(value, known))


def remember(data: object) -> None:
    """Note the secrets in some keywords, so that `redact` finds them without their names."""
    _known_secrets.update(_secrets_in(data, False))


def _environment() -> list[tuple[str, str]]:
    """The environment variables that may hold a secret: by their names, or inside a URL."""
    return [(name, text) for name, text in os.environ.items() if is_secret(name) or "://" in text]


def _members(data: Mapping[object, object] | Sequence[object]) -> Iterator[tuple[object, bool]]:
    """The values of a mapping or the items of a list, each with whether it is named as a secret."""
    if isinstance(data, Mapping):
        yield from ((item, is_secret(name)) for name, item in data.items())
        return
    for before, item in zip((None, *data), data, strict=False):
        # It may be a header and its value, or the words of a command.
        yield item, is_secret(before) and (len(data) == 2 or str(before).startswith("--"))


def _secrets_in(data: object, named: bool, depth: int = 0) -> Iterator[str]:
    """Each way in which a secret of `data` may be written. If it is `named`, all of it is one."""
    if isinstance(data, Mapping | list | tuple) and depth < 8:  # it may hold itself
        for item, secret in _members(data):
            yield from _secrets_in(item, named or secret, depth + 1)
    elif isinstance(data, str):
        found = [data[start:end] for start, end in _spans(data, by_name="://" in data)]
        if named:  # a header's value has a scheme before the secret itself, as in "Bearer ..."
            found += [data.strip(), *re.findall(r"(?i)^(?:bearer|basic|token|api-key) (\S+)", data)]
        for text in found:
            if len(text) >= _MIN_SECRET_LENGTH and REDACTED not in text:
                yield from (text, repr(text)[1:-1], json.dumps(text)[1:-1])
                yield from (quote(text, safe="", errors="replace"), unquote(text))


def _spans(text: str, *, by_name: bool = True) -> Iterator[tuple[int, int]]:
    """The start and end of each secret in a text, found by its form or by the name before it."""
    for form in _FORMS:
        yield from (found.span("secret") for found in form.finditer(text))
    for name in _NAME.finditer(text) if by_name else ():
        if is_secret(name[name.lastgroup or 0]) and (found := _VALUE.match(text, name.end())):
            yield found.span("bare" if found["bare"] else "quoted")


def _redacted_text(text: str, known: list[str]) -> str:
    spans = list(_spans(text))
    for secret in (REDACTED, *known):  # the marker is among them so that it is never split
        if secret in text:
            spans += (found.span() for found in re.finditer(re.escape(secret), text))
    parts, done = [], 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start >= done:
            parts += [text[done:start], REDACTED]
        done = max(done, end)
    return "".join([*parts, text[done:]]) if parts else text


def _redacted(value: object, known: list[str]) -> object:
    if isinstance(value, str):
        return _redacted_text(value, known)
    if not isinstance(value, Mapping | list | tuple):
        return value
    items = [
        REDACTED if secret and _could_be_secret(item) else _redacted(item, known)
        for item, secret in _members(value)
    ]
    if isinstance(value, Mapping):
        return dict(zip(value, items, strict=True))
    return items if isinstance(value, list) else tuple(items)


def _could_be_secret(value: object) -> bool:
    """False for a mere setting under a secret's name, as in `token=None` or `use_token=True`."""
    return not (value is None or isinstance(value, bool) or (isinstance(value, str) and not value))


def _redact_record(record: logging.LogRecord) -> bool:
    """A logging filter that redacts a record's message and traceback, and drops nothing."""
    if (message := redact(record.getMessage())) != record.getMessage():
        record.msg, record.args = message, ()
    if record.exc_info and record.exc_info[1] is not None:
        trace = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
        if (shown := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, shown
    return True


logging.getLogger("rlmesh").addFilter(_redact_record)
