"""Which scoring model a `ConstrainedClassifier` gets, and in which form that model takes the table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.model import SelfFittingModel
from karush.core.solver import Solver
from karush.estimators import wrapping
from karush.plugins.models.mlp import MLP
from karush.plugins.models.tabular.linear import LinearModel
from karush.plugins.models.tabular.trees import BoostedTrees
from karush.plugins.rates.language.expressions import criteria_of
from karush.toolkit.tables import Survey, TableEncoder
from karush.toolkit.training.workers import current_workers

if TYPE_CHECKING:
    from karush.estimators.constrained import ConstrainedClassifier

InputForm: TypeAlias = Literal["network", "one-hot", "ordinal", "as given"]
"""A network takes one-hot features too, but those of a large table are expanded only as they are read."""

MAX_CELLS_IN_MEMORY = 2**26
"""A model that fits itself needs all rows at once. For a larger table, "auto" picks a network, which streams them."""

_NETWORK_DEFAULTS = {"steps": None, "batch_size": None, "optimizer": None, "surrogate": "logistic"}
_MAX_ORDINAL_LEVELS = 20_000


class ScoringModel(NamedTuple):
    """What `rates.fit` takes as its model, with the encoder that makes its x."""

    model: Any
    inputs: InputForm
    encoder: TableEncoder | None


def calls_for_network(options: "ConstrainedClassifier") -> bool:
    """Whether the arguments alone do."""
    given = [name for name, default in _NETWORK_DEFAULTS.items() if getattr(options, name) != default]
    if len(options.hidden):
        given.append("hidden")
    if options.solver is not None and registry.resolve("solver", options.solver, Solver).trains:
        given.append("solver")
    is_auto = options.model == "auto"
    if options.estimator is not None:
        if not is_auto:
            raise InputError("estimator= takes the place of model=, so give only one of them.")
        return False
    if is_auto:
        return bool(given or criteria_of(options.problem.objective))
    if given and options.model != "network":
        raise InputError(f"{given[0]}= is for a network, but the model is {options.model!r}.")
    return bool(options.model == "network")


def choose_model(options: "ConstrainedClassifier", survey: Survey, labels: Array) -> ScoringModel:
    """`labels` are the classes, with a positive one second."""
    declared = {survey.sample.name(name): kind for name, kind in (options.columns or {}).items()}
    declared = {name: kind for name, kind in declared.items() if name not in options.withheld_columns_}
    survey = survey.without(options.withheld_columns_)
    if isinstance(options.estimator, str):
        return _for_score_column(options.estimator, survey, declared)
    if options.estimator is not None:
        return _for_estimator(options.estimator, survey, declared, labels)

    is_large = survey.rows * len(survey.sample.columns) > MAX_CELLS_IN_MEMORY
    if calls_for_network(options) or (options.model == "auto" and (is_large or current_workers().size > 1)):
        network = MLP(options.hidden, outputs=len(labels) if len(labels) > 2 else 1)
        return ScoringModel(network, "network", TableEncoder.fit(survey, declared, bins=options.bins))

    models = named_models(options.model, options.bins)
    if models[0].for_codes(()) is None:
        return ScoringModel(models, "one-hot", TableEncoder.fit(survey, declared))
    encoder = TableEncoder.fit(survey, declared, max_levels=_MAX_ORDINAL_LEVELS)
    return ScoringModel(
        [each.for_codes(wrapping.categorical_positions(encoder)) for each in models], "ordinal", encoder
    )


def named_models(model: str | SelfFittingModel, bins: int) -> Sequence[SelfFittingModel]:
    """The models to compare for an argument `model` other than "network"."""
    if model == "auto":
        return [LinearModel(bins=bins), BoostedTrees()]
    return [LinearModel(bins=bins) if model == "linear" else registry.resolve("model", model, SelfFittingModel)]


def _for_score_column(column: str, survey: Survey, kinds: dict[str, str]) -> ScoringModel:
    name = survey.sample.name(column)
    encoder = TableEncoder.fit(survey, {**kinds, name: "number"}, max_levels=_MAX_ORDINAL_LEVELS)
    names = [each.name for each in encoder.ordinal_columns]
    if name not in names:
        raise InputError(f"The column of scores {name!r} must hold numbers that differ.")
    position = names.index(name)
    scores = encoder.ordinal(survey.sample)[:, position]
    model = wrapping.ScoreColumn(
        position=position,
        categorical=wrapping.categorical_positions(encoder),
        is_probability=bool(np.nanmin(scores) >= 0 and np.nanmax(scores) <= 1),
    )
    return ScoringModel(model, "ordinal", encoder)


def _for_estimator(estimator: Any, survey: Survey, kinds: dict[str, str], labels: Array) -> ScoringModel:
    if not all(hasattr(estimator, method) for method in ("fit", "get_params")):
        raise InputError(f"estimator must be a scikit-learn classifier or a column's name, but got {estimator!r:.100}.")
    is_weighted = survey.sample.weights is not None or survey.sample.counts is not None
    model = wrapping.OutsideEstimator(estimator=estimator, labels=labels.tolist(), is_weighted=is_weighted)
    if not wrapping.encodes_columns(estimator):
        return ScoringModel(model, "one-hot", TableEncoder.fit(survey, kinds))
    return ScoringModel(
        attrs.evolve(model, takes_numbers=False, encoder=_auxiliary_encoder(survey, kinds)), "as given", None
    )


def _auxiliary_encoder(survey: Survey, kinds: dict[str, str]) -> TableEncoder | None:
    """A pipeline may read what the encoder cannot, such as free text alone."""
    sample = survey.sample
    if not sample.named:
        # The columns of an array are named by their places, which change as some are left out.
        renamed = {f"x{place}": column for place, column in enumerate(sample.columns.values())}
        survey = Survey.of(lambda: [attrs.evolve(sample, columns=renamed)])
        kinds = {}
    try:
        return TableEncoder.fit(survey, kinds, max_levels=_MAX_ORDINAL_LEVELS)
    except InputError:
        return None
