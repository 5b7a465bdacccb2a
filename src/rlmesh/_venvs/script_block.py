"""Reads the `# /// script` block of a Python file, as PEP 723 defines it."""

from __future__ import annotations

import io
import re
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmesh._rlmesh import unknown_name

_OPENING = re.compile(r"#\s*///\s*script\s*")
_CLOSING = re.compile(r"#\s*///\s*")
_Source = dict[str, str | bool]
# Any other setting would have no effect on the way in which uv is run, so it is refused.
_UV_SETTINGS: dict[str, Any] = {
    "constraint-dependencies": list[str],
    "exclude-dependencies": list[str],
    "exclude-newer": str,
    "index": list[dict[str, Any]],
    "override-dependencies": list[str],
    "sources": dict[str, _Source | list[_Source]],
}
_KEYS: dict[str, Any] = {
    "dependencies": list[str],
    "requires-python": str,
    "tool": dict[str, dict[str, Any]],
}


@dataclass(frozen=True, slots=True)
class ScriptBlock:
    """What a block asks for."""

    packages: list[str]
    python: str
    exclude: list[str]
    uv: dict[str, Any]
    """Its other settings for uv. Each package has a list of sources, and paths are absolute."""


def read_block(source: bytes, folder: Path) -> ScriptBlock | None:
    """The block of a file in `folder`, if it has one. A bad block is a ValueError."""
    if (text := _toml_text(source)) is None:
        return None
    import msgspec

    try:
        table = _checked(msgspec.toml.decode(text), _KEYS, "key of such a block")
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not valid TOML: {error}") from None
    uv = _checked(table.get("tool", {}).get("uv", {}), _UV_SETTINGS, "setting that rlmesh gives uv")
    for name, given in uv.get("sources", {}).items():
        sources = uv["sources"][name] = given if isinstance(given, list) else [given]
        for one in (one for one in sources if "path" in one):
            one["path"] = str((folder / str(one["path"])).resolve())
    for index in uv.get("index", ()):
        if "://" not in str(index.get("url", "://")):
            index["url"] = (folder / str(index["url"])).resolve().as_uri()
    exclude = uv.pop("exclude-dependencies", [])
    return ScriptBlock(table.get("dependencies", []), table.get("requires-python", ""), exclude, uv)


def _checked(table: dict[str, Any], types: dict[str, Any], what: str) -> dict[str, Any]:
    import msgspec

    for key, value in table.items():
        if key not in types:
            raise ValueError(unknown_name(what, key, types))
        try:
            msgspec.convert(value, types[key])
        except msgspec.ValidationError as error:
            raise ValueError(f"{key}: {error}") from None
    return table


def _comments(source: bytes) -> dict[int, str]:
    """The comments that have a line to themselves, by its number. One in a string is none."""
    found, text = {}, io.StringIO(source.decode("utf-8-sig", "replace"), newline=None)
    try:
        for token in tokenize.generate_tokens(text.readline):
            if token.type == tokenize.COMMENT and token.line.lstrip().startswith("#"):
                found[token.start[0]] = token.string
    except (SyntaxError, tokenize.TokenError):
        pass  # whichever Python imports the file will say what is wrong, and it may be a newer one
    return found


def _toml_text(source: bytes) -> str | None:
    """The block's TOML, after blank lines that give it the file's line numbers."""
    comments = _comments(source)
    openings = [number for number, text in comments.items() if _OPENING.fullmatch(text)]
    if not openings:
        return None
    if len(openings) > 1:
        raise ValueError(f"there is one at line {openings[0]} and another at line {openings[1]}")
    lines = [""] * openings[0]
    while (text := comments.get(len(lines) + 1)) is not None:
        if _CLOSING.fullmatch(text):
            return "\n".join(lines)
        lines.append(text[1:].removeprefix(" "))
    raise ValueError(
        f"it opens at line {openings[0]}, but line {len(lines) + 1} is no comment; begin each of "
        "its lines with `#`, and end it with `# ///`"
    )
