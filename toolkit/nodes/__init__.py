"""What every node shares: batching, failure reports and the implicit derivative.

Most new nodes subclass `ClosedFormNode`. One that needs more control subclasses `HostNode`, and gives a `Plan` for
each `NodeBatch`.
"""

from karush.toolkit.nodes.batching import (
    FLOAT32_ROUNDING,
    NodeBatch,
    NodeInputs,
    Shape,
    as_array,
    find_nan,
    replace_samples,
)
from karush.toolkit.nodes.closed_form import ClosedFormNode, ForwardResult
from karush.toolkit.nodes.host_node import ADVICE, Attached, HostNode, Plan
from karush.toolkit.nodes.implicit import (
    Equation,
    LinearSolve,
    solve_by_inverse,
    solve_tight_rows,
    sum_if_shared,
    vecmat,
)
from karush.toolkit.nodes.recording import Recording, example_inputs, record, replay
from karush.toolkit.nodes.roots import (
    MAX_DENSE_UNKNOWNS,
    Roots,
    find_roots,
    flatten_residual,
    linearization,
    root_equation,
)
from karush.toolkit.nodes.sparse_inputs import split_sparse

__all__ = [
    "ADVICE",
    "FLOAT32_ROUNDING",
    "MAX_DENSE_UNKNOWNS",
    "Attached",
    "ClosedFormNode",
    "Equation",
    "ForwardResult",
    "HostNode",
    "LinearSolve",
    "NodeBatch",
    "NodeInputs",
    "Plan",
    "Recording",
    "Roots",
    "Shape",
    "as_array",
    "example_inputs",
    "find_nan",
    "find_roots",
    "flatten_residual",
    "linearization",
    "record",
    "replace_samples",
    "replay",
    "root_equation",
    "solve_by_inverse",
    "solve_tight_rows",
    "split_sparse",
    "sum_if_shared",
    "vecmat",
]
