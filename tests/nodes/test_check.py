"""`nodes.check` passes a right node and explains a wrong one."""

import numpy as np
import pytest
from nodes.reference import MinKL

from karush import nodes, ops

X = np.array([[1.0, 2, 3], [4, 1, 1]])


class Detached(MinKL):
    def objective(self, x, u):
        return super().objective(ops.stop_gradient(x), u)


def test_a_right_node_passes(backend):
    report = nodes.check(MinKL(), backend.tensor(X, "float32"))
    assert (report.ok, report.findings) == (True, ())
    assert report.error < 1e-7
    assert nodes.check(nodes.QP(), np.eye(3), -X, G=np.eye(3), h=np.full(3, 1.5))


def test_a_cut_derivative_is_found_and_explained(backend):
    report = nodes.check(Detached(), X)
    assert not report
    assert "input 0 is off by" in str(report)
    assert "stop_gradient" in str(report)


def test_failed_and_degenerate_samples_are_named(backend):
    report = nodes.check(nodes.Sparsemax(), np.array([[1.0, 0], [np.nan, 0], [0.5, 0.1]]))
    assert not report.ok
    assert [finding[:12] for finding in report.findings] == ["For sample 1", "Sample 0 is "]
    assert report.error < 1e-8


def test_degenerate_samples_are_compared_if_there_are_no_others(backend):
    class Twice(Detached):
        def equalities(self, x, u):
            return [ops.sum(u) - 1] * 2

    assert "Every sample is degenerate" in str(nodes.check(Twice(), X))
    Twice.objective = MinKL.objective
    assert nodes.check(Twice(), X)


class Softmax(nodes.ClosedFormNode):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, x):
        return ops.softmax(x)

    def vjp(self, x, u, cotangent):
        return self.factor * u * (cotangent - ops.sum(u * cotangent, -1, keepdims=True))


@pytest.mark.parametrize("x", [(0, 0, -30), (1e-20, -1e-20, -30), (0, 0, -1e6), (0, 0, 0), (0, 0, -np.inf)])
def test_entries_of_zero_are_moved_too(backend, x):
    assert nodes.check(Softmax(1.0), x).findings == ()
    assert not nodes.check(Softmax(0.0), x)
    assert not nodes.check(Softmax(1.001), x)


def test_a_zero_on_the_edge_of_a_domain_moves_inward(backend):
    design = np.array([[1.0, 0], [1, 1], [1, 2], [1, 3]])
    assert nodes.check(nodes.LeastSquares(), design, [1.0, 3, 9, 0], weights=[1.0, 1, 0, 2]).findings == ()
    assert nodes.check(MinKL(), X * 1e-4)
