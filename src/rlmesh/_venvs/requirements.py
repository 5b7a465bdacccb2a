"""What an env needs of the Python environment that it runs in, and how a file declares that."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from rlmesh._rlmesh import TargetError

if TYPE_CHECKING:
    from rlmesh._venvs.needs import Needs

_NAME = r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?"
_CLAUSE = r"\s*(?:[=!~]=|[<>]=?)\s*\d[\w.*]*\s*"
# Only the outline of each is checked here, as every benchmark's module makes a Requirements, and
# `packaging` is slow to import. It reads them in full when they are first used.
_OUTLINES = {
    "packages": (rf"\s*{_NAME}\s*(?:(?:[\[(<>;@]|[=!~]=).*)?", "mujoco==3.2.3"),
    "exclude": (_NAME, "torch"),
}


@dataclass(frozen=True, slots=True)
class Requirements:
    """The packages and the Python that an env needs."""

    packages: Sequence[str] = ()
    """Each is written as for pip, such as "mujoco==3.2.3"."""
    _: KW_ONLY
    python: str = ""
    """The versions of Python that will do, such as ">=3.10,<3.13"."""
    exclude: Sequence[str] = ()
    """The names of packages to leave out, although one of the others asks for them."""
    _uv_json: str = field(default="{}", repr=False)
    """The rest of an inline block's `[tool.uv]`, as text so that it can be hashed."""

    def __post_init__(self) -> None:
        for name, (outline, example) in _OUTLINES.items():
            given = getattr(self, name)
            if isinstance(given, str) or not isinstance(given, Sequence):
                raise TypeError(f"{name} must be a list, such as [{example!r}], not {given!r}")
            for one in given:
                if not (isinstance(one, str) and re.fullmatch(outline, one)):
                    raise ValueError(f"each of {name} is written like {example!r}, not {one!r}")
            object.__setattr__(self, name, tuple(one.strip() for one in given))
        if not isinstance(self.python, str) or not re.fullmatch(
            rf"(?:{_CLAUSE}(?:,|$))*", self.python
        ):
            raise ValueError(
                f"python is a range such as '>=3.10,<3.13' or '==3.12.*', not {self.python!r}"
            )

    def unmet(self) -> list[str]:
        """A sentence for each requirement that this interpreter does not meet."""
        from rlmesh._venvs.installed import Installed

        return [gap.sentence for gap in Installed.here().gaps(self._needs())]

    def _needs(self) -> Needs:
        from rlmesh._venvs.needs import Needs

        return Needs.parse(self.packages, self.python, self.exclude, json.loads(self._uv_json))


def inline_requirements(file: Path) -> Requirements | None:
    """What a file's `# /// script` block (PEP 723) asks for, read without running the file."""
    source = file.read_bytes()
    if not re.search(rb"#\s*///\s*script", source):
        return None
    from rlmesh._venvs.script_block import read_block

    try:
        if (block := read_block(source, file.absolute().parent)) is None:
            return None
        found = Requirements(
            block.packages,
            python=block.python,
            exclude=block.exclude,
            _uv_json=json.dumps(block.uv, sort_keys=True),
        )
        found._needs()
    except ValueError as error:
        raise TargetError(f"the `# /// script` block of {file} is wrong: {error}") from None
    return found
