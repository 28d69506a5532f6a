"""Optimisation problems as differentiable layers."""

from karush.core.node import Node, Solution, Status
from karush.plugins.node_solvers.base import Attempt, Expansion, NodeProblem, NodeSolver
from karush.plugins.node_solvers.conic import ConeProblem
from karush.plugins.nodes.checking import Check, check
from karush.plugins.nodes.convex import Convex
from karush.plugins.nodes.declarative import DeclarativeNode
from karush.plugins.nodes.least_squares import LeastSquares
from karush.plugins.nodes.projections import L1Ball, L2Ball, LInfBall, Simplex, Sparsemax
from karush.plugins.nodes.qp import QP
from karush.plugins.nodes.scalar import RobustPool, SoftTopK
from karush.plugins.nodes.transport import OptimalTransport

__all__ = [
    "QP",
    "Attempt",
    "Check",
    "ConeProblem",
    "Convex",
    "DeclarativeNode",
    "Expansion",
    "L1Ball",
    "L2Ball",
    "LInfBall",
    "LeastSquares",
    "Node",
    "NodeProblem",
    "NodeSolver",
    "OptimalTransport",
    "RobustPool",
    "Simplex",
    "SoftTopK",
    "Solution",
    "Sparsemax",
    "Status",
    "check",
]
