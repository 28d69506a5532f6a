"""ALIAS."""

from karush.plugins.rates.train.network_scorer import NetworkScorer as NetworkScorer  # ALIAS
