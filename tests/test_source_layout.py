"""The rules in docs/architecture.md that keep the Rust source easy to find one's way in."""

import functools
import graphlib
import re
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.M)


def module_of(file):
    parts = file.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] in ("mod", "lib") else parts


FILES = {module_of(file): file for file in SOURCE.rglob("*.rs") if file.name != "tests.rs"}


@functools.cache
def code(module):
    """A file without its tests and comments."""
    text = re.split(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{", FILES[module].read_text(), flags=re.M)[0]
    return re.sub(r"//.*", "", text)


def flattened(tree):
    """The paths in a `use` tree such as `a::{b, c::{d, e}}`."""
    tree = re.sub(r"\s+as \w+|\s", "", tree)
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + name for name in group[2].split(",") if name)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return [path.removesuffix("::self").split("::") for path in tree.split(",")]


@functools.cache
def imports(module):
    """Each `use` as whether it re-exports, and its path."""
    return [
        (bool(is_public), path) for is_public, tree in USE.findall(code(module)) for path in flattened(tree)
    ]


def home(module, path):
    """The module that defines what `path` names in `module`, with re-exports followed."""
    if not path:
        return module
    name, *rest = path
    if name in ("crate", "super", "self"):
        return home({"crate": (), "super": module[:-1], "self": module}[name], rest)
    if (*module, name) in FILES:
        return home((*module, name), rest)
    for _, imported in imports(module):
        if imported[-1] == name and imported[0] != name:
            return home(module, imported + rest)
    return module


def dependencies(module):
    paths = [path for is_public, path in imports(module) if not is_public]
    # A module's name alone says nothing of which files in it are used. The paths through it do.
    paths = [path for path in paths if home(module, path)[-1:] != (path[-1],)]
    paths += [path.split("::") for path in re.findall(r"\w+(?:::\w+)+", USE.sub("", code(module)))]
    # Its methods are spread over many files, and everything builds arrays.
    return {home(module, path) for path in paths if "Array" not in path} - {module}


def test_no_files_import_each_other_in_a_circle():
    graph = {module: dependencies(module) for module in FILES}
    assert ("run", "pacer") in graph["run", "executor"]
    assert ("mlx", "runtime", "scheduler") in graph["run", "pacer"]
    graphlib.TopologicalSorter(graph).prepare()


def test_each_module_uses_only_those_below_it():
    page = (SOURCE.parent / "docs/architecture.md").read_text()
    rows = page.split("| Module | Job |")[1].split("\n\n")[0].splitlines()[2:]
    order = [name for row in rows for name in re.findall(r"`(\w+)", row.split("|")[1])]

    def height(module):
        return -order.index(module[0] if module else "lib")

    for module in FILES:
        assert [used for used in dependencies(module) if height(used) > height(module)] == [], module


def test_only_the_back_end_asks_which_device_it_is_on():
    choose_or_report = {("config",), ("provider",), ("mlx", "runtime", "thread")}
    question = re.compile(r"(?<!on_device\()\b(Device|Backend)::[A-Z]|library_backend\(|target_os")
    asking = {module for module in FILES if question.search(code(module))}
    assert ("mlx", "backend", "quirks") in asking
    assert {module for module in asking if module[:2] != ("mlx", "backend")} <= choose_or_report
