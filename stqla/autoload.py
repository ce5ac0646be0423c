"""Makes `import stqla` enough for `torch.export.load` and `torch.onnx.export` to know the ops.

Importing stqla must not import PyTorch or ONNX Script, so the ops are registered when those first
reach for the part that needs them. Nothing else about any import changes.
"""

import sys
from importlib import import_module

# What is imported ahead of PyTorch's reader of exported programs, and of the translations to ONNX.
_NEEDS = {
    "torch._export.serde.serialize": "stqla.runtime.dispatch",
    "onnxscript.function_libs.torch_lib.ops": "stqla.runtime.onnxscript",
}


class _Watcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if (ours := _NEEDS.get(name)) and ours not in sys.modules:
            import_module(ours)


def watch() -> None:
    sys.meta_path.insert(0, _Watcher())
    for theirs, ours in _NEEDS.items():
        if theirs in sys.modules:
            import_module(ours)
