"""The record of a `Classifier`, which is what a file or a copy holds of it. It has none of the training rows."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from karush.core.errors import InputError
from karush.core.selector import Candidates
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.rows import label_array
from karush.plugins.rates.crossfit.scorers import EstimateThresholdScorer, PluginScorer
from karush.plugins.rates.evaluate.certificate import Certificate
from karush.plugins.rates.evaluate.disclosure import withhold_training_records
from karush.plugins.rates.evaluate.provenance import Provenance
from karush.plugins.rates.evaluate.verdict import Verdict
from karush.plugins.rates.postprocess.fixed_scores import ThresholdScorer
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.scorer import Scorer
from karush.plugins.rates.select.stochastic_classifier import StochasticClassifier
from karush.plugins.rates.trade_off.curves import TradeOffs
from karush.plugins.rates.train.network_scorer import NetworkScorer

if TYPE_CHECKING:
    from karush.plugins.rates.classifier import Classifier

_SCORERS: dict[str, type[Scorer]] = {
    "network": NetworkScorer,
    "thresholds": ThresholdScorer,
    "plug_in": PluginScorer,
    "estimate_thresholds": EstimateThresholdScorer,
}
"""By the "kind" that each writes into its record."""


def write_record(classifier: "Classifier", mixture: StochasticClassifier, provenance: Provenance) -> Record:
    """The classifier with its two private parts. The scoring model is in it, whether or not a file can hold that."""
    classes = classifier.classes
    validation = classifier.validation_verdict
    record = {
        "problem": classifier.problem.to_record(),
        "classes": classes if classes.dtype.kind in "biuf" else classes.tolist(),
        "scorer": mixture.scorer.to_record(classifier.heaviest),
        "members": [list(member) for member in mixture.members],
        "weights": classifier.weights,
        "salt": mixture.rotations,
        "verdict": classifier.verdict.to_record(),
        "validation_verdict": validation and validation.to_record(),
        "certificate": classifier.certificate and classifier.certificate.to_record(),
        "trade_offs": classifier.trade_offs and attrs.asdict(classifier.trade_offs),
        "history": dict(classifier.history),
        "candidates": {name: getattr(classifier.candidates, name) for name in attrs.fields_dict(Candidates)},
        "provenance": provenance.to_record(),
    }
    verdicts = filter(None, [classifier.verdict, validation])
    return withhold_training_records(record, {name for each in verdicts for name in each.public_names})


def read_record(record: Record, architecture: Any) -> dict[str, Any]:
    """The arguments of `Classifier`. `architecture` is the user's model, for a record that lacks it."""
    members = record["members"]
    weights = record["weights"]
    member_weights = weights[weights > 0]
    heaviest = members[int(member_weights.argmax())]
    scorer = _read_scorer(record["scorer"], record["classes"], heaviest, architecture)
    validation = record["validation_verdict"]
    certificate = record["certificate"]
    trade_offs = record.get("trade_offs")
    return {
        "problem": RateProblem(**record["problem"]),
        "verdict": Verdict.from_record(record["verdict"]),
        "validation_verdict": validation and Verdict.from_record(validation),
        "certificate": certificate and Certificate.from_record(certificate),
        "trade_offs": trade_offs and TradeOffs.from_record(trade_offs),
        "history": record["history"],
        "candidates": Candidates(**record["candidates"]),
        "weights": weights,
        "mixture": StochasticClassifier(scorer, members, member_weights, record["salt"]),
        "provenance": Provenance.from_record(record["provenance"]),
    }


def _read_scorer(record: Record, labels: Any, values: Snapshot, architecture: Any) -> Scorer:
    model = record["model"]
    if model is None and record["needs_model"]:
        if architecture is None:
            raise InputError("it was fitted on a model of your own, so pass that model as architecture=.")
        model = architecture
    classes = labels if isinstance(labels, np.ndarray) else label_array(labels)
    return _SCORERS[record["kind"]].from_record(record, model, classes, values)
