"""The package as users get it, and the order of its layers."""

import ast
import fnmatch
import subprocess
import sys
import zipfile
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

import stqla

ROOT = Path(__file__).parent.parent
# Each may import only from those before it.
LAYERS = """
    version graphs tasks fusion storage cache forks diagnostics primitives syntax ir expansion
    catalog analysis display report testing step schedule codegen targets compiler runtime
    autoload nn shipping capacity measure dmm training cli __main__ __init__
""".split()  # noqa: SIM905
PROGRAM = """
import torch, stqla, sys
from stqla.cli import main
assert stqla.__file__.startswith(sys.argv[1])
assert main(["check", "trnn"]) == 0
rnn = stqla.compile("trnn", 3, 5)
rnn(torch.ones(4, 2, 3))[0].sum().backward()
print(rnn.path)
"""


def test_the_wheel_runs_elsewhere_with_an_empty_path(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert Path(wheel).name.startswith(f"stqla-{stqla.__version__}-")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    environment = {"PATH": "", "PYTHONPATH": str(site), "STQLA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", PROGRAM, str(site)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("cpu kernels\n")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


@cache
def modules():
    """The syntax tree of each module in the package."""
    paths = sorted((ROOT / "stqla").rglob("*.py"))
    return {module_name(path): ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def imports(tree):
    """All that a file may import, wherever it says so."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                found.update(alias.name for alias in node.names)
            case ast.ImportFrom():
                assert not node.level, "imports are written in full"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                found.update(name if name in modules() else node.module for name in inner)
            case ast.Call(args=[name, *_]) if ast.unparse(node.func).endswith("import_module"):
                found.update(matching(name, tree))
    return found


def matching(name, tree):
    """The modules that `import_module(name)` may mean. A variable may hold any of the strings."""
    if isinstance(name, ast.JoinedStr):
        pattern = "".join(p.value if isinstance(p, ast.Constant) else "*" for p in name.values)
        return fnmatch.filter(modules(), pattern)
    if isinstance(name, ast.Constant):
        return [name.value]
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [string for string in strings if string in modules()]


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n  from stqla.ir.cell import Cell",
        "if TYPE_CHECKING:\n  from stqla.ir import cell",
        "class A:\n  def f(self):\n    import stqla.ir.cell",
        "import_module('stqla.ir.cell')",
        "importlib.import_module(f'stqla.ir.{name}')",
        "HOME = 'stqla.ir.cell'\nimport_module(HOME)",
    ],
)
def test_no_way_of_importing_is_missed(source):
    assert "stqla.ir.cell" in imports(ast.parse(source))


def rank(module):
    return LAYERS.index([*module.split("."), "__init__"][1])


def test_imports_run_one_way():
    upward = [
        f"{module} imports {other}"
        for module, tree in modules().items()
        for other in sorted(imports(tree))
        if (other in modules() and rank(other) > rank(module))
        or (other.partition(".")[0] == "torch" and rank(module) < LAYERS.index("targets"))
    ]
    assert not upward


def test_no_files_import_each_other():
    graph = {module: imports(tree) - {module} for module, tree in modules().items()}
    TopologicalSorter(graph).prepare()  # It raises an error that lists the cycle.


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in modules().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert not {name: found for name, found in homes.items() if len(found) > 1}
