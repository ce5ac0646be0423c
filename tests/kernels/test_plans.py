"""What the plans of cells with slices, joins and windows do, and what they do not copy."""

import pytest

import stqla
from stqla import compiler
from stqla.schedule.plan import Gradients, Loop, Products, Sweep, unlooped
from stqla.schedule.signature import Role
from stqla.targets.cpu import target as cpu
from stqla.targets.cuda import target as cuda
from tests.kernels.awkward import REARRANGED
from tests.kernels.harness import Subject

TARGETS = pytest.mark.parametrize("target", [cpu, cuda], ids=["cpu", "cuda"])


def plans(text, target, width=24):
    program = Subject(stqla.parse(text), width, width).variant().program
    tasks = compiler.Task(save=True), compiler.Task(False, *program.differentiable)
    return [compiler.plan(program, target, task) for task in tasks]


def kinds(passes):
    return [kinds(each.body) if isinstance(each, Loop) else type(each) for each in passes]


@TARGETS
def test_packed_gates_take_one_product_and_one_sweep_a_step(target):
    forward, backward = plans(REARRANGED["packed gates"], target)
    assert kinds(forward.passes) == [Products, [Products, Sweep]]
    assert kinds(backward.passes) == [[Sweep, Products], Products, Gradients]
    for plan in (forward, backward):
        assert not plan.before and not plan.after
        products = [each for each in unlooped(plan.passes) if not isinstance(each, Sweep)]
        assert {p.matrix.role for each in products for p in each.each} == {Role.WEIGHT}


def test_neighbouring_blocks_of_a_matrix_are_one_product_in_place():
    text = "cell C(x) -> y\n size Z = 2 * X\n param W: Z -> H\n y = W @ [tanh(x), sin(x)]"
    source = cuda.generate(plans(text, cuda)[0])
    assert [job.product.width for job in source.jobs if hasattr(job, "product")] == [48]
    assert source.packed_bytes == 0


@TARGETS
def test_products_write_straight_into_a_joined_output(target):
    text = "cell C(x) -> y: Z\n size Z = 2 * H\n param W, U: X -> H\n y = [W @ x, U @ x]"
    program = Subject(stqla.parse(text), 24, 24).variant().program
    (products,) = compiler.plan(program, target, compiler.Task()).passes
    results = sorted((p.result.role, p.result.offset) for p in products.each)
    assert results == [(Role.SEQUENCE, 0), (Role.SEQUENCE, 24)]


@TARGETS
def test_a_loop_of_small_matrices_stays_in_one_sweep(target):
    for plan in plans(REARRANGED["small systems"], target):
        assert not any(isinstance(each, Loop) for each in plan.passes)


def test_a_weight_that_a_loop_reads_twice_has_one_total():
    _, backward = plans(REARRANGED["renamed axis"], cpu)
    assert any(isinstance(each, Loop) for each in backward.passes)
    assert len(backward.sums) == 1
