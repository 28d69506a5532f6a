"""Train a classifier under requirements on its rates, and learn whether they hold."""

from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.rows import Dataset
from karush.plugins.rates.evaluate.certificate import Certificate, Finding
from karush.plugins.rates.evaluate.verdict import Outcome, Requirement, Verdict
from karush.plugins.rates.fitting import fit
from karush.plugins.rates.frontier import Frontier, frontier
from karush.plugins.rates.language.expressions import Constraint, Expression
from karush.plugins.rates.language.fairness import (
    demographic_parity,
    equal_opportunity,
    equalized_odds,
    gap_between_groups,
    gap_to_overall,
)
from karush.plugins.rates.language.parser import parse
from karush.plugins.rates.language.vocabulary import (
    accuracy,
    between,
    churn,
    cross_entropy,
    error,
    f_score,
    fnr,
    fpr,
    loss,
    losses,
    maximum,
    minimum,
    model_loss,
    positive_rate,
    pr_auc,
    precision,
    recall,
    roc_auc,
    tnr,
    tpr,
    wins,
)
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.surrogates import Surrogate

__all__ = [
    "BoundProblem",
    "Certificate",
    "Classifier",
    "Constraint",
    "Dataset",
    "Expression",
    "Finding",
    "Frontier",
    "Outcome",
    "RateProblem",
    "Requirement",
    "Surrogate",
    "Verdict",
    "accuracy",
    "between",
    "churn",
    "cross_entropy",
    "demographic_parity",
    "equal_opportunity",
    "equalized_odds",
    "error",
    "f_score",
    "fit",
    "fnr",
    "fpr",
    "frontier",
    "gap_between_groups",
    "gap_to_overall",
    "loss",
    "losses",
    "maximum",
    "minimum",
    "model_loss",
    "parse",
    "positive_rate",
    "pr_auc",
    "precision",
    "recall",
    "roc_auc",
    "tnr",
    "tpr",
    "wins",
]
