"""The recipe for the layers of a `SplineFlow`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from karush.core import registry
from karush.core.errors import InputError, check_count
from karush.core.flow import Flow
from karush.plugins.flows.bijectors.chain import Chain
from karush.plugins.flows.bijectors.conditioner import ConditionerFactory
from karush.plugins.flows.bijectors.linear import LULinear, Permutation
from karush.plugins.flows.tabular.columns import Layout
from karush.plugins.flows.tabular.discrete import Discrete
from karush.plugins.flows.tabular.table_model import TableModel

MAX_LAYERS = 256


@attrs.frozen
class Architecture:
    """The fields are the arguments of `SplineFlow`."""

    layers: int | Flow
    bins: int
    hidden: tuple[int, ...]
    layer: str
    linear: bool
    context: int
    masks: Sequence[Sequence[bool]] | None
    split: float | None
    conditioner: ConditionerFactory

    def __attrs_post_init__(self) -> None:
        check_count("context", self.context, least=0)
        if not isinstance(self.layers, Flow):
            check_count("layers", self.layers, most=MAX_LAYERS)
        if self.masks is not None and np.ndim(self.masks) != 2:
            raise InputError(f"masks must be a list of masks of one length, but got {self.masks!r}.")

    def model_for(self, layout: Layout) -> TableModel:
        features, levels = len(layout.numeric), sum(layout.sizes)
        discrete = Discrete(layout.sizes, self.context, self.hidden) if levels else None
        if not isinstance(self.layers, Flow):
            return TableModel(layout, self._chain(self.layers, features, levels) if features else None, discrete)
        if self.layers.features != features:
            raise InputError(
                f"The layers given take {self.layers.features} columns, but {features} are numeric, and those at "
                f"{layout.discrete.tolist()} are discrete. Give a number of layers, or change columns=."
            )
        return TableModel(layout, self.layers, discrete)

    def _chain(self, count: int, features: int, levels: int) -> Chain:
        layers: list[Flow] = []
        for place in range(count):
            order = range(features) if self.masks else _order(features, place)
            if self.linear:
                layers.append(LULinear(features, order))
            elif list(order) != sorted(order):
                layers.append(Permutation(features, order))
            mask = self.masks[place % len(self.masks)] if self.masks else None
            offered = {"bins": self.bins, "hidden": self.hidden, "context": self.context + levels}
            asked = {"mask": mask, "split": self.split, "conditioner": self.conditioner}
            layers.append(self._layer(features, offered, asked))
        return Chain(layers)

    def _layer(self, features: int, offered: Mapping[str, Any], asked: Mapping[str, Any]) -> Flow:
        """A layer gets each `offered` option that it names. It must take each one that the user `asked` for."""
        if not isinstance(self.layer, str):
            raise InputError(f"layer must be a name, but got {self.layer!r}. Pass flows of your own as layers=.")
        named = inspect.signature(registry.find("flow", self.layer).load()).parameters
        options = {name: value for name, value in offered.items() if name in named}
        options |= {name: value for name, value in asked.items() if value is not None}
        layer: Flow = registry.create("flow", self.layer, features=features, **options)
        return layer


def _order(features: int, place: int) -> Sequence[int]:
    """Each pair of layers moves both halves of one split of the columns, and the next pair splits them anew."""
    if place % 2 or (place and features <= 2):
        return range(features)[::-1]
    return np.random.default_rng(place).permutation(features).tolist() if place else range(features)
