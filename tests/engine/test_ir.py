"""Tests of the IR's operations, topological order, rewriting, constant folding and verifier."""

import dataclasses

import numpy as np
import pytest

from bprop.engine import TraceBuilder
from bprop.engine.graph import Node, Trace, View, toposort
from bprop.engine.index_maps import IndexMap
from bprop.engine.ops import Op
from bprop.engine.optimise import pipeline
from bprop.engine.optimise.pipeline import CompileOptions, run_passes
from bprop.engine.verifier import InvalidTraceError, verify_trace

VARIABLE = Node(Op.VARIABLE, (4,), (), 0)
INDEX = Node(Op.CONSTANT, (3,), (), np.arange(3.0))


def make_trace(node):
    return Trace(np.dtype(float), {}).replace_updates({VARIABLE: node.view}, ())


def trace_sgd_step():
    """Trace a step to which every compiler pass applies."""
    builder = TraceBuilder(np.float32)
    weight, x = builder.add_variable((64, 64), require_finite=True), builder.add_batch(0, (1, 64))
    delta = np.tanh(x @ weight.T)
    weight -= builder.add_learning_rate() * (delta.T @ x)
    return builder.build_trace((delta * delta).sum())


def test_nodes_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        VARIABLE.op = Op.COPY


@pytest.mark.parametrize("op", [op for op in Op if op.properties.identity is not None])
def test_algebraic_properties_match_numpy(op):
    ufunc, properties = getattr(np, op.name.lower()), op.properties
    assert ufunc(3.0, properties.identity) == 3
    assert (ufunc(3.0, 5.0) == ufunc(5.0, 3.0)) == properties.is_commutative
    assert properties.fold is None or properties.fold(3.0, 5.0) == ufunc(3.0, 5.0)


def test_toposort_is_stable_and_omits_dead_nodes():
    first, second, dead = (Node(op, (4,), (VARIABLE.view,)) for op in (Op.EXP, Op.LOG, Op.SIN))
    total = Node(Op.ADD, (4,), (first.view, second.view))
    assert toposort([total], [second, dead, first]) == [VARIABLE, second, first, total]
    assert toposort([total], [total, second]) == [VARIABLE, first, second, total]


def test_toposort_handles_graphs_deeper_than_the_recursion_limit():
    chain = [VARIABLE]
    for _ in range(5000):
        chain.append(Node(Op.NEGATIVE, (4,), (chain[-1].view,)))
    assert toposort(chain[-1:]) == chain


def test_rewrite_updates_users_and_schedules_new_nodes():
    exponential = Node(Op.EXP, (4,), (VARIABLE.view,))
    trace = make_trace(Node(Op.SIN, (4,), (exponential.view,)))

    def negate_exponent(node, original):
        if original is not exponential:
            return node
        return node.replace_args([Node(Op.NEGATIVE, (4,), node.args).view])

    rewritten = trace.rewrite(negate_exponent)
    verify_trace(rewritten, "negate_exponent")
    assert [node.op for node in rewritten.nodes] == [Op.VARIABLE, Op.NEGATIVE, Op.EXP, Op.SIN]
    assert [node.op for node in trace.nodes] == [Op.VARIABLE, Op.EXP, Op.SIN]


@pytest.mark.parametrize(
    ("is_single_step", "sections"),
    [(False, ["full", "before", "after"]), (True, ["full", "rollback"])],
)
def test_passes_do_not_modify_their_input(is_single_step, sections):
    trace = trace_sgd_step()
    nodes, updates = list(trace.nodes), dict(trace.updates)
    assert list(run_passes([trace], CompileOptions(is_single_step), lanes=8).traces) == sections
    assert (list(trace.nodes), trace.updates) == (nodes, updates)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (Node(Op.ADD, (4,), (VARIABLE.view,)), "has 1 operands, not 2"),
        (Node(Op.ADD, (4,), (VARIABLE.view, INDEX.view)), "incompatible shapes"),
        (Node(Op.SUM, (4,), (VARIABLE.view,)), "incompatible shapes"),
        (Node(Op.GATHER, (4,), (VARIABLE.view, INDEX.view)), "incompatible shapes"),
        (Node(Op.EXP, (4,), (VARIABLE.view,), 3), "params of type int"),
        (Node(Op.EXP, (4,), (View(VARIABLE, IndexMap((4,), (1,), ((0, 1),))),)), "out of bounds"),
        (Node(Op.EXP, (4,), (View(VARIABLE, IndexMap((4,), (2,), ((0, -1),))),)), "out of bounds"),
        (
            Node(Op.WRITE, (4,), (VARIABLE.view, INDEX.view), IndexMap((3,), (2,), ((0, 1),))),
            "writes out of bounds",
        ),
        (Node(Op.EMPTY, (1, 4)), "axis of size 0 or 1"),
        (Node(Op.STALE, (4,), (), 0), "must not occur"),
        (INDEX, "wrong shape"),
    ],
)
def test_verifier_rejects_invalid_node(node, message):
    with pytest.raises(InvalidTraceError, match=message):
        verify_trace(make_trace(node), "test")


@pytest.mark.parametrize(
    ("corrupt_nodes", "message"),
    [
        (lambda nodes: nodes[::-1], "precedes its operand"),
        (lambda nodes: (*nodes, nodes[-1]), "listed twice"),
        (lambda nodes: (*nodes, INDEX), "not the set of nodes"),
    ],
)
def test_verifier_rejects_invalid_node_list(corrupt_nodes, message):
    trace = make_trace(Node(Op.EXP, (4,), (VARIABLE.view,)))
    with pytest.raises(InvalidTraceError, match=message):
        verify_trace(dataclasses.replace(trace, nodes=corrupt_nodes(trace.nodes)), "test")


def test_verifier_error_identifies_the_pass_that_produced_invalid_ir(monkeypatch):
    def reverse_nodes(trace):
        return dataclasses.replace(trace, nodes=trace.nodes[::-1])

    monkeypatch.setattr(pipeline, "simplify_trace", reverse_nodes)
    with pytest.raises(InvalidTraceError, match="after simplify_trace"):
        run_passes([trace_sgd_step()], CompileOptions(), lanes=8)


def test_constant_folding_rounds_to_float32(run_compiled):
    def add_and_subtract(a):
        return np.ones_like(a) + 1e-8 - 1

    a = np.ones(3, np.float32)
    np.testing.assert_array_equal(run_compiled(add_and_subtract, a), add_and_subtract(a))


def test_constant_array_preserves_negative_zeros(run_compiled):
    actual = run_compiled(lambda a: np.copysign(a, np.array([0.0, -0.0])), np.ones(2))
    assert actual.tolist() == [1, -1]
