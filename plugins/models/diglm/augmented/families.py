"""Which families a fit tries, given what the user asked for and which values the labels take."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from karush.core.arrays import Array
from karush.core.glm import GLM
from karush.core.link import Link
from karush.plugins.glm.continuous import Gamma, Gaussian
from karush.plugins.glm.counts import NegativeBinomial, Poisson
from karush.plugins.glm.distributional.dispersion import VaryingDispersion
from karush.plugins.glm.distributional.flow import LabelFlow, LabelRange
from karush.plugins.glm.family import Dispersed
from karush.plugins.glm.links import Identity, Log, Squareplus
from karush.plugins.glm.tweedie import Tweedie
from karush.plugins.models.diglm.augmented.loss import MeanCriterion
from karush.toolkit.data import Dataset

_SQUAREPLUS_WIDTH = 0.03
"""In standard deviations of the label. Means well above it are linear in the predictor."""


class FamilyOptions(NamedTuple):
    """One link, with the loss that fits the mean under it and the families that can go around that mean."""

    criterion: MeanCriterion
    classical: Sequence[GLM]
    """They have one dispersion at most."""
    distributional: GLM | None
    may_be_classical: bool = True
    """False if the user asked for the distributional family. The others then serve the baseline only."""


def family_options(asked: GLM | None, y: Array) -> list[FamilyOptions]:
    """The options for each link to try. `asked` has seen the labels `y`, and None leaves the choice to the fit."""
    labels = LabelRange.of(y)
    if asked is None:
        return [_options_under(link, labels, LabelFlow(link), y) for link in _links_for(labels, y)]
    if isinstance(asked, LabelFlow):
        links = [asked.link] if asked.link else _links_for(asked.range, y)
        options = [_options_under(link, asked.range, LabelFlow(link, labels=asked.labels), y) for link in links]
        return [each._replace(may_be_classical=False) for each in options]
    family = asked.on_host()
    if isinstance(family, VaryingDispersion):
        return [FamilyOptions(MeanCriterion.of(family.family, y), [family.family], family, may_be_classical=False)]
    can_vary = isinstance(family, Dispersed) and family.dispersion is None
    return [FamilyOptions(MeanCriterion.of(family, y), [family], VaryingDispersion(family) if can_vary else None)]


def _links_for(labels: LabelRange, y: Array) -> list[Link]:
    """Positive labels may be a sum of effects or a product."""
    if not labels.is_positive:
        return [Identity()]
    return [Squareplus(_SQUAREPLUS_WIDTH * (float(y.std()) or 1.0)), Log()]


def _options_under(link: Link, labels: LabelRange, flow: LabelFlow, y: Array) -> FamilyOptions:
    flow.prepare(y)
    if link.acts_as(Log) and labels.is_positive:
        criterion = MeanCriterion(Poisson(link), is_quasi=True)
    else:
        criterion = MeanCriterion.of(Gaussian(link), y)
    classical: list[GLM]
    if not labels.is_positive:
        classical = [Gaussian(link)]
    elif labels.is_whole:
        classical = [Poisson(link), NegativeBinomial(link)]
    else:
        classical = [Tweedie(link) if labels.zero_odds else Gamma(link)]
    return FamilyOptions(criterion, [family.on_host() for family in classical], flow)


def link_score(options: FamilyOptions, predictor: Array, rows: Dataset) -> float:
    """The Poisson loss, which is fair to links for positive labels, as it heeds both small and large means."""
    with np.errstate(all="ignore"):
        mean = options.criterion.family.mean(predictor)
        score = float(np.average(mean - rows.y * np.log(mean), weights=rows.total_weights))
    return score if np.isfinite(score) else np.inf
