"""Conformance checks for plugin authors to call from pytest.

Each takes a registered name, a class or an unused instance, and runs on every installed backend. A failure is an
AssertionError that names the backend and the promise that was broken.
"""

from karush.testing.backends import check_backend
from karush.testing.flows import check_flow
from karush.testing.glms import check_glm
from karush.testing.links import check_link
from karush.testing.models import check_model
from karush.testing.nodes import check_node, check_node_solver
from karush.testing.rates import check_rate
from karush.testing.solvers import check_selector, check_solver
from karush.testing.surrogates import check_surrogate

__all__ = [
    "check_backend",
    "check_flow",
    "check_glm",
    "check_link",
    "check_model",
    "check_node",
    "check_node_solver",
    "check_rate",
    "check_selector",
    "check_solver",
    "check_surrogate",
]
