"""Optimisation problems as differentiable layers."""

from karush.core.node import Node, Solution, Status
from karush.core.node_solver import Attempt, ConeProblem, Expansion, NodeProblem, NodeSolver
from karush.plugins.nodes.checking import Check, check
from karush.plugins.nodes.conic.node import Convex
from karush.plugins.nodes.declarative.node import DeclarativeNode
from karush.plugins.nodes.gallery.least_squares import LeastSquares
from karush.plugins.nodes.gallery.pooling import RobustPool
from karush.plugins.nodes.gallery.projections import L2Ball, LInfBall
from karush.plugins.nodes.gallery.simplex import L1Ball, Simplex, Sparsemax
from karush.plugins.nodes.gallery.top_k import SoftTopK
from karush.plugins.nodes.gallery.transport.node import OptimalTransport
from karush.plugins.nodes.qp.node import QP
from karush.toolkit.nodes import ClosedFormNode, ForwardResult

__all__ = [
    "QP",
    "Attempt",
    "Check",
    "ClosedFormNode",
    "ConeProblem",
    "Convex",
    "DeclarativeNode",
    "Expansion",
    "ForwardResult",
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
