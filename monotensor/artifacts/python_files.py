"""The Python files of a package: its module, and a copy of the runtime."""

from importlib import resources
from pathlib import Path
from typing import Any

_COMMON = '''\
_default = Session(_program)

{entries}
reset, get_state, set_state = _default.reset, _default.get_state, _default.set_state


def session() -> Session:
    """A new session, which shares the code and the weights and has state of its own."""
    return _default.session()
'''


def python_files(facts: dict[str, Any], module: str, *subpackages: str) -> dict[str, str]:
    """`module` is a template that loads `_program`, and has `{common}` where the sessions go."""
    bound = "\n".join(f"{entry['name']} = _default.{entry['name']}" for entry in facts["entries"])
    files = {"__init__.py": module.format(name=facts["name"], common=_COMMON.format(entries=bound))}
    for folder in ("", *[f"{name}/" for name in subpackages]):
        for source in resources.files("monotensor.runtime").joinpath(folder).iterdir():
            if source.name.endswith(".py"):
                files[f"_runtime/{folder}{source.name}"] = source.read_text("utf-8")
    return files


def write_files(package: Path, files: dict[str, str]) -> None:
    for file, text in files.items():
        (package / file).parent.mkdir(parents=True, exist_ok=True)
        (package / file).write_bytes(text.encode())
