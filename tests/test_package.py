"""The package as users get it, and the order of its layers."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent
# Each may import only from those before it.
LAYERS = [
    *("graphs", "storage", "diagnostics", "primitives", "syntax", "cache", "ir", "catalog"),
    *("analysis", "display", "report", "testing", "step", "schedule", "codegen", "targets"),
    *("runtime", "nn", "capacity", "measure", "dmm", "training", "cli"),
]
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
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    environment = {"PATH": "", "PYTHONPATH": str(site), "STQLA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", PROGRAM, str(site)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("cpu kernels\n")


def test_imports_run_one_way():
    for path in (ROOT / "stqla").rglob("*.py"):
        layer = path.relative_to(ROOT / "stqla").parts[0].removesuffix(".py")
        if layer in ("__init__", "__main__", "autoload", "forks"):
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inner in ((prefix + alias.name).split(".") for alias in node.names):
                assert package != "stqla" or set(inner[:1]) <= set(allowed), f"{path}: {inner}"
                assert package != "torch" or "targets" in allowed, f"{path} imports torch"
