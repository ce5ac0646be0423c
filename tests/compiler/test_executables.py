"""Compiled code is the same in every process, is found again on disk, and goes with its module."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

import stqla
from stqla import compiler
from stqla.runtime import routine

BUILD = """
import hashlib, sys, stqla
from stqla import compiler
from stqla.step.lower import Lowering, Options, Precision
from stqla.targets.cpu import target as cpu
from stqla.targets.cuda import target as cuda

for name in sys.argv[1:]:
    cell = stqla.load(name)
    lowering = Lowering(cell, cell.bind(9, 9), Options(True, True), Precision())
    program = compiler.step_program(lowering)
    task = compiler.Task(False, *program.differentiable)
    code = compiler.build(program, cpu, task).code.files, compiler.build(program, cuda, task).code
    print(name, hashlib.sha256(repr(code).encode()).hexdigest())
assert "torch" not in sys.modules
"""


@pytest.mark.slow
def test_the_code_is_the_same_whatever_came_before_and_needs_no_pytorch():
    def digests(seed, *names):
        environment = os.environ | {"PYTHONHASHSEED": seed, "STQLA_CACHE_DIR": "off"}
        command = [sys.executable, "-c", BUILD, *names]
        return set(subprocess.check_output(command, env=environment, text=True).splitlines())

    first = digests("1", "gru", "mamba2", "mlstm")
    assert len(first) == 3 and first == digests("2", "mlstm", "mamba2", "gru")


def train(width):
    torch.manual_seed(0)
    rnn = stqla.compile("gru", width, width)
    rnn(torch.randn(3, 2, width))[0].sum().backward()
    return rnn


def test_a_dropped_module_takes_its_code_along_and_the_disk_gives_it_back(monkeypatch):
    before = set(routine._loaded)
    rnn = train(13)
    expected = [p.grad for p in rnn.parameters()]
    held = [weakref.ref(routine._loaded[key]) for key in set(routine._loaded) - before]
    held.append(weakref.ref(rnn.l0._routine))
    del rnn
    gc.collect()
    assert [each() for each in held] == [None] * 3

    monkeypatch.setattr(compiler, "plan", None)
    torch.testing.assert_close([p.grad for p in train(13).parameters()], expected, rtol=0, atol=0)
