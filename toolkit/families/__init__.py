"""What fits, intervals and diagnostics compute from any `GLM` family, with or without closed forms."""

from karush.toolkit.families.parameters import fit_family_parameters
from karush.toolkit.families.quantiles import (
    interval_tails,
    label_quantiles,
    mixture_quantiles,
    prediction_interval,
    randomised_ranks,
)
from karush.toolkit.families.terms import initial_predictor, likelihood_terms, observed_terms, with_neutral_shape

__all__ = [
    "fit_family_parameters",
    "initial_predictor",
    "interval_tails",
    "label_quantiles",
    "likelihood_terms",
    "mixture_quantiles",
    "observed_terms",
    "prediction_interval",
    "randomised_ranks",
    "with_neutral_shape",
]
