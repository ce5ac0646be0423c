from dataclasses import replace

import pytest

from stqla.runtime import routine
from stqla.targets.cpu import processor

OLDER = {"avx2": ("haswell", ("+avx", "+avx2", "+f16c", "+fma")), "sse": ("x86-64", ("+sse2",))}


@pytest.fixture(params=OLDER)
def older_processor(request, monkeypatch):
    """Compiles for an earlier x86 processor, whose code this one can run."""
    name, features = OLDER[request.param]
    host = processor.host()
    if not set(features) <= set(host.features):
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setattr(routine, "_routines", {})  # Those of earlier tests hold the host's code.
    monkeypatch.setattr(processor, "_detect", lambda: replace(host, name=name, features=features))
