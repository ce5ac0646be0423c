"""Makes `import stqla` enough for `torch.export.load` to find the custom ops.

Importing stqla must not import PyTorch, so the ops are registered when PyTorch first reaches for
its reader of exported programs. Nothing else about any import changes.
"""

import sys
from importlib import import_module

_READER, _OPS = "torch._export.serde.serialize", "stqla.runtime.dispatch"


class _Watcher:
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == _READER and _OPS not in sys.modules:
            import_module(_OPS)


def watch() -> None:
    if _READER in sys.modules:
        import_module(_OPS)
    else:
        sys.meta_path.insert(0, _Watcher())
