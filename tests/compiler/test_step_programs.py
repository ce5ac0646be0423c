"""The step program: frozen values, the verifier, and what the scheduler takes from the analysis."""

from dataclasses import FrozenInstanceError, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stqla
from stqla import catalog, compiler, testing
from stqla.compiler import Task
from stqla.fusion import fuse
from stqla.schedule.plan import Loop, Products
from stqla.step.lower import Lowering, Options, Precision, Randomness
from stqla.step.passes import RESET
from stqla.step.value import Axis, Value, m
from stqla.step.verify import MalformedProgram, verify
from stqla.step.walks import FEW_LANES
from stqla.targets.cpu import target as cpu
from stqla.targets.cuda import target as cuda

LEAKY = "cell Leaky(x) -> h\n param W\n h = 0.9 * h[t-1] + W @ x"


def program_of(cell, width=6, **options):
    first, *_ = cell.inputs.values()
    sizes = (width, width) if first == ("H",) else (None if cell.sizes.get("X") else 4, width)
    return compiler.step_program(Lowering(cell, cell.bind(*sizes), Options(**options), Precision()))


def test_nothing_can_be_changed():
    program = program_of(stqla.parse(LEAKY))
    with pytest.raises(FrozenInstanceError):
        program.values[0].dtype = "f64"
    with pytest.raises(FrozenInstanceError):
        program.inputs = ()
    with pytest.raises(TypeError):
        program.outputs["h"] = program.values[0]


def test_planning_leaves_its_program_as_it_was():
    program = program_of(stqla.load("mamba"), lengths=True)
    before = str(program)
    for target in (cpu, cuda):
        compiler.plan(program, target, Task(False, *program.differentiable))
    assert str(replace(program)) == before


def test_values_that_differ_only_in_the_sign_of_zero_stay_apart():
    assert m.number(0.0, "f32") == m.number(0, "f32") != m.number(-0.0, "f32")


def test_released_masks_are_drawn_first_and_noise_also_outside_training():
    cell = stqla.parse(
        """cell C(x: H) -> y
        y = normal(a, 1) + dropout(a, 0.25) + bernoulli(sigmoid(x))
        a = dropout(locked_dropout(x, 0.5), 0.125)"""
    )
    training, plain = (
        [*Lowering(cell, cell.bind(6, 6), Options(training=on), Precision()).draws.values()]
        for on in (True, False)
    )
    assert plain == [Randomness("normal"), Randomness("uniform")]
    masks = [
        Randomness("dropout", 0.25),
        Randomness("dropout", 0.125),
        Randomness("locked_dropout", 0.5, "a._mask"),
    ]
    assert training == masks + plain


def faults():
    program = program_of(stqla.parse(LEAKY))
    (x,), (W,), (past,) = program.inputs, program.parameters, program.states
    for rule, output in {
        "declares what it reads": m.where(RESET, past, 0),
        "has the axes of its arguments": Value("add", (x, past), past.axes, "f32"),
        "in the program's dtype": Value("exp", (past,), past.axes, "f64"),
        "is a primitive": Value("expp", (past,), past.axes, "f32"),
        "with that many arguments": Value("add", (past,), past.axes, "f32"),
        "no axis comes twice": Value("spread", (past,), past.axes * 2, "f32"),
        "drops no axis": Value("spread", (past,), x.axes, "f32"),
        "keeps the number of entries": m.view(past, (Axis("K", 5),)),
        "removes axes": Value("sum", (past,), x.axes, "f32"),
        "fits both of its ends": Value("matmul", (W, past), past.axes, "f32", transposed=(False,)),
        "have its dtype": Value("matmul", (W, x), past.axes, "f16", transposed=(False,)),
        "lies within it": m.slice(past, *past.axes, 3, x.axes),
        "has the axes of the whole": m.join([x, x], past.axes, *past.axes),
        "the axes that it walks": m.cumsum(past, over=x.axes),
        "no step reads a total": past + m.total(past),
    }.items():
        yield pytest.param(replace(program, outputs={"h": output}), rule, id=rule)
    yield pytest.param(replace(program, states={past: x}), "a state keeps its type", id="state")
    half = replace(past, axes=x.axes, label=past.label._replace(part=past.part))
    yield pytest.param(replace(program, outputs={}, states={half: x}), "fill its tensor", id="part")


@pytest.mark.parametrize(("program", "rule"), list(faults()))
def test_the_verifier_names_the_rule_that_is_broken(program, rule):
    with pytest.raises(MalformedProgram, match=rule):
        verify(program)


def assert_obeys_the_analysis(cell):
    """A matrix runs step by step in the plan exactly if `explain` shows it as firmware."""
    stages = stqla.check(cell).stages
    program = program_of(cell, FEW_LANES)  # A narrower filter's products are spelled out.
    plan = compiler.plan(program, cpu, Task())
    loops = [each for each in plan.passes if isinstance(each, Loop)]
    stepped = [p for loop in loops for ps in loop.body if isinstance(ps, Products) for p in ps.each]
    ports = plan.signature.ports
    named = {ports[p.matrix.slot].name for p in stepped if p.matrix.role.name == "WEIGHT"}
    products = [node for stage in stages for node in stage.firmware if node.op == "matmul"]
    matrices = {node: node.name.partition("[")[0] for node in products}  # and not their blocks
    firmware = set(matrices.values())
    formed = {name for node, name in matrices.items() if node.weights.args}
    assert named == {name for name in firmware - formed if not cell.params[name].symmetric}
    assert bool(stepped) == bool(firmware)


@pytest.mark.parametrize("name", catalog.names())
def test_the_catalog_is_scheduled_as_it_is_explained(name):
    assert_obeys_the_analysis(stqla.load(name))


@settings(max_examples=15)
@given(testing.cells())
def test_random_cells_are_scheduled_as_they_are_explained(cell):
    assert_obeys_the_analysis(cell)


@settings(max_examples=150)
@given(st.data())
def test_fused_groups_are_of_one_kind_and_can_run_in_order(data):
    count = data.draw(st.integers(2, 14))
    nodes = st.integers(0, count - 1)
    edges = data.draw(st.lists(st.tuples(nodes, nodes), max_size=25))
    needs = {n: [min(edge) for edge in edges if min(edge) < max(edge) == n] for n in range(count)}
    kinds = {n: data.draw(st.sampled_from("ab")) for n in needs}
    pairs = data.draw(st.lists(st.tuples(nodes, nodes), max_size=25))
    groups = fuse(needs, pairs, kinds, lambda a, b: a if a == b else None, str)

    order = [node for members, _ in groups for node in members]
    assert sorted(order) == [*needs]
    assert all(order.index(need) < order.index(node) for node in needs for need in needs[node])
    assert all(kinds[node] == kind for members, kind in groups for node in members)
    assert len(groups) == 1 or len(set(kinds.values())) == 2
