"""Builds the layers of a `SplineFlow` from its arguments, once the kinds of its columns are known."""

import inspect
from collections.abc import Sequence

import attrs
import numpy as np

from karush.core import registry
from karush.core.errors import InputError, check_count
from karush.core.flow import Flow
from karush.core.module import check_layer
from karush.plugins.flows.bijectors.chain import Chain
from karush.plugins.flows.bijectors.conditioner import ConditionerFactory
from karush.plugins.flows.bijectors.linear import LULinear, Permutation
from karush.plugins.flows.tabular.discrete import DiscreteModel
from karush.plugins.flows.tabular.layout import TableLayout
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
        check_layer(self.context, 1)
        if not isinstance(self.layers, Flow):
            check_count("layers", self.layers, most=MAX_LAYERS)
        if self.masks is not None and np.ndim(self.masks) != 2:
            raise InputError(f"masks must be a list of masks of one length, but got {self.masks!r}.")

    def model_for(self, layout: TableLayout) -> TableModel:
        """A new model for a table with this layout."""
        features = len(layout.numeric)
        levels = sum(layout.sizes)
        discrete = DiscreteModel(layout.sizes, self.context, self.hidden) if levels else None
        if not isinstance(self.layers, Flow):
            chain = self._make_chain(self.layers, features, self.context + levels) if features else None
            return TableModel(layout, chain, discrete)
        if self.layers.features != features:
            raise InputError(
                f"The layers given take {self.layers.features} columns, but {features} are numeric, and those at "
                f"{layout.discrete.tolist()} are discrete. Give a number of layers, or change columns=."
            )
        return TableModel(layout, self.layers, discrete)

    def _make_chain(self, count: int, features: int, context: int) -> Chain:
        layers: list[Flow] = []
        for position in range(count):
            order = range(features) if self.masks else _column_order(features, position)
            if self.linear:
                layers.append(LULinear(features, order))
            elif list(order) != sorted(order):
                layers.append(Permutation(features, order))
            mask = self.masks[position % len(self.masks)] if self.masks else None
            layers.append(self._make_layer(features, context, mask))
        return Chain(layers)

    def _make_layer(self, features: int, context: int, mask: Sequence[bool] | None) -> Flow:
        """A layer gets each size that its constructor names. It must take any other option that the user set."""
        if not isinstance(self.layer, str):
            raise InputError(f"layer must be a name, but got {self.layer!r}. Pass flows of your own as layers=.")
        accepted = inspect.signature(registry.find("flow", self.layer).load()).parameters
        sizes = {"bins": self.bins, "hidden": self.hidden, "context": context}
        choices = {"mask": mask, "split": self.split, "conditioner": self.conditioner}
        options: dict[str, object] = {name: value for name, value in sizes.items() if name in accepted}
        options |= {name: value for name, value in choices.items() if value is not None}
        layer: Flow = registry.create("flow", self.layer, features=features, **options)
        return layer


def _column_order(features: int, position: int) -> Sequence[int]:
    """Each pair of layers moves both halves of one split of the columns, and the next pair splits them anew."""
    if position == 0:
        return range(features)
    if position % 2 == 1 or features <= 2:
        return range(features)[::-1]
    return list(np.random.default_rng(position).permutation(features).tolist())
