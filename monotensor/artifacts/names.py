"""Which names an artifact may have, and how the names that users chose appear in C."""

import json
import keyword
import re
import sys
from collections.abc import Iterable

from monotensor.codegen.target import Target
from monotensor.runtime.errors import FormatError

_PLAIN = re.compile(r"[A-Za-z]([A-Za-z0-9_]{0,98}[A-Za-z0-9])?")
# These would hide a module or a system library that the artifact needs, or the folder that pip builds in.
_TAKEN = {*sys.stdlib_module_names, "numpy", "monotensor", "build", "c", "m", "dl", "rt", "pthread"}
_IN_JAVASCRIPT = ("getState", "setState", "then", "new")  # a promise would call `then`


def _check_plain(name: object, what: str) -> None:
    if not isinstance(name, str) or not _PLAIN.fullmatch(name) or keyword.iskeyword(name):
        raise FormatError(
            f"{what} cannot be called {name!r}: the name must suit both Python and C. Use up to 100 ASCII letters, "
            "digits and inner underscores, starting with a letter, and no keyword"
        )


def check_name(name: str) -> None:
    _check_plain(name, "an artifact")
    if name in _TAKEN:
        raise FormatError(f"an artifact cannot be called {name!r}, which Python or C already uses; choose another name")


def check_entry_name(entry: str, target: Target | None = None) -> None:
    _check_plain(entry, "an artifact's entry point")
    if entry == "set_threads" or (target is not None and target.system == "wasm" and entry in _IN_JAVASCRIPT):
        raise FormatError(f"an entry point cannot be called {entry!r}, which the artifact uses itself; rename it")


def entry_stem(name: str, entry: str) -> str:
    """What the C functions of an entry point start with."""
    return name if entry == "run" else f"{name}_{entry}"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """A different C identifier for each name. The prefix keeps them clear of keywords and macros."""
    found: list[str] = []
    for name in names:
        wanted = identifier = "_".join([prefix, *re.findall("[A-Za-z0-9]+", name)])
        repeat = 1
        while identifier in found or identifier == prefix:
            identifier = f"{wanted}_{(repeat := repeat + 1)}"
        found.append(identifier)
    return found


def commented(text: str) -> str:
    """ASCII on one line, which can neither end a C comment nor form a trigraph."""
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0>\\", json.dumps(text)[1:-1])
