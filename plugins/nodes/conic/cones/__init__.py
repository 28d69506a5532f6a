"""Each kind of cone, as equations that say that a slack and a multiplier are complementary."""

from functools import lru_cache

import numpy as np

from karush.core.arrays import Array
from karush.core.cone_problem import ConeSizes
from karush.plugins.nodes.conic.cones.base import Cone, Nonnegative, Zero
from karush.plugins.nodes.conic.cones.exponential import Exponential
from karush.plugins.nodes.conic.cones.power import PowerCone
from karush.plugins.nodes.conic.cones.symmetric import SecondOrder, Semidefinite


@lru_cache(32)
def cone_blocks(sizes: ConeSizes) -> list[tuple[Cone, Array]]:
    """`sizes.blocks`, with each kind's name replaced by its equations."""
    cones: dict[str, Cone] = {
        "zero": Zero(),
        "nonnegative": Nonnegative(),
        "second_order": SecondOrder(),
        "semidefinite": Semidefinite(),
        "exponential": Exponential(),
        "power": PowerCone(np.array(sizes.power)),
    }
    return [(cones[kind], rows) for kind, rows in sizes.blocks]
