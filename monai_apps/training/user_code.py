"""The source files of a user's own steps, found without running them."""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_apps.bundle.config import IMPORT, LIBRARIES, Config, texts_in

DOTTED_NAME = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+")


def user_modules(config: Config, recipe_root: Path) -> dict[str, Path]:
    """Return, by name, the user's modules that a config names, and those that they import in turn.

    They lie in the recipe's folder, as `scripts/` does, or elsewhere on Python's path outside the installed packages.
    """
    folders = [recipe_root, *user_folders_on_path()]
    modules: dict[str, Path] = {}
    waiting = list(names_in_config(config))
    while waiting:
        for name, file in modules_along(waiting.pop(), folders).items():
            if name not in modules:
                modules[name] = file
                package = name if file.name == "__init__.py" else name.rpartition(".")[0]
                waiting += imported_names(file.read_bytes(), package)
    return modules


def user_folders_on_path() -> list[Path]:
    """Return the folders on Python's path that hold neither its standard library nor installed packages."""
    standard_library = Path(sysconfig.get_path("stdlib"))
    folders = []
    for folder in map(Path, sys.path):
        holds_packages = "site-packages" in folder.parts or "dist-packages" in folder.parts
        if not holds_packages and not folder.is_relative_to(standard_library):
            folders.append(folder)
    return folders


def names_in_config(config: Config) -> Iterator[str]:
    """Yield the dotted names that a config may import: its `_target_`s, and those of its `$import` lines."""
    for text in texts_in(config):
        if IMPORT.match(text):
            yield from imported_names(text.removeprefix("$"), package="")
        elif DOTTED_NAME.fullmatch(text):
            yield text


def imported_names(source: str | bytes, package: str) -> list[str]:
    """Return the dotted name of all that some code imports. Its relative imports count from `package`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return []  # Python reports this when the step is built.
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = [node.module] if node.module else []
            if node.level:  # One dot is the package itself, and each further dot goes up one.
                origin.insert(0, package.rsplit(".", node.level - 1)[0])
            names += [".".join([*origin, alias.name]) for alias in node.names]
    return names


def modules_along(dotted_name: str, folders: Sequence[Path]) -> dict[str, Path]:
    """Return the files that Python runs to reach a name such as `scripts.steps.WithoutRim`, in the first folder."""
    parts = dotted_name.split(".")
    if parts[0] in LIBRARIES or "" in parts:
        return {}
    for folder in folders:
        modules = {}
        for depth in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:depth])
            for file in (stem.with_suffix(".py"), stem / "__init__.py"):  # As for Python, a package wins.
                if file.is_file():
                    modules[".".join(parts[:depth])] = file
        if modules:
            return modules
    return {}
