"""Optimisation problems as differentiable layers."""

from karush.core.cone_problem import ConeProblem
from karush.core.node import Node, Solution, Status
from karush.core.node_solver import Attempt, Expansion, NodeProblem, NodeSolver, Pattern, SparseExpansion, SparseProblem
from karush.plugins.nodes.checking import Check, check
from karush.plugins.nodes.conic.node import Convex
from karush.plugins.nodes.declarative.fixed_point import FixedPoint
from karush.plugins.nodes.declarative.node import DeclarativeNode
from karush.plugins.nodes.declarative.root import Root
from karush.plugins.nodes.gallery.eigenvectors import Eigenvectors
from karush.plugins.nodes.gallery.least_squares import LeastSquares
from karush.plugins.nodes.gallery.projections import L2Ball, L2Sphere, LInfBall, LInfSphere
from karush.plugins.nodes.gallery.robust.least_squares import RobustLeastSquares
from karush.plugins.nodes.gallery.robust.pnp import PnP
from karush.plugins.nodes.gallery.robust.pooling import RobustPool
from karush.plugins.nodes.gallery.robust.vector_pooling import RobustVectorPool
from karush.plugins.nodes.gallery.simplex import L1Ball, L1Sphere, Simplex, Sparsemax
from karush.plugins.nodes.gallery.top_k import SoftTopK
from karush.plugins.nodes.gallery.transport.node import OptimalTransport
from karush.plugins.nodes.linear.node import LP
from karush.plugins.nodes.linear.perturbed import Perturbed
from karush.plugins.nodes.linear.spo import SPOPlus
from karush.plugins.nodes.qp.node import QP
from karush.toolkit.nodes import ClosedFormNode, ForwardResult

__all__ = [
    "LP",
    "QP",
    "Attempt",
    "Check",
    "ClosedFormNode",
    "ConeProblem",
    "Convex",
    "DeclarativeNode",
    "Eigenvectors",
    "Expansion",
    "FixedPoint",
    "ForwardResult",
    "L1Ball",
    "L1Sphere",
    "L2Ball",
    "L2Sphere",
    "LInfBall",
    "LInfSphere",
    "LeastSquares",
    "Node",
    "NodeProblem",
    "NodeSolver",
    "OptimalTransport",
    "Pattern",
    "Perturbed",
    "PnP",
    "RobustLeastSquares",
    "RobustPool",
    "RobustVectorPool",
    "Root",
    "SPOPlus",
    "Simplex",
    "SoftTopK",
    "Solution",
    "SparseExpansion",
    "SparseProblem",
    "Sparsemax",
    "Status",
    "check",
]
