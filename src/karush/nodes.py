"""Optimisation problems as differentiable layers."""

from karush.core.node import Node, Solution, Status
from karush.plugins.node_solvers.base import Attempt, Expansion, NodeProblem, NodeSolver
from karush.plugins.nodes.declarative import DeclarativeNode
from karush.plugins.nodes.qp import QP

__all__ = ["QP", "Attempt", "DeclarativeNode", "Expansion", "Node", "NodeProblem", "NodeSolver", "Solution", "Status"]
