"""Train a classifier under requirements on its rates, and learn whether they hold."""

from karush.core.rate import Confusion, Rate, Ratio
from karush.core.surrogate import Surrogate
from karush.plugins.rates.audit.auditing import audit
from karush.plugins.rates.audit.result import Alarm, Audit, AuditedRule, AuditFinding
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.evaluate.assurance import Assurance, Prospect
from karush.plugins.rates.evaluate.certificate import Certificate, Finding
from karush.plugins.rates.evaluate.verdict import Outcome, Requirement, Verdict
from karush.plugins.rates.fitting import fit
from karush.plugins.rates.language.combinators import between, maximum, minimum
from karush.plugins.rates.language.expressions import Constraint, Expression
from karush.plugins.rates.language.fairness import (
    demographic_parity,
    equal_opportunity,
    equalized_odds,
    gap_between_groups,
    gap_to_overall,
)
from karush.plugins.rates.language.parser import parse
from karush.plugins.rates.language.score_terms import cross_entropy, loss, model_loss, pr_auc, roc_auc
from karush.plugins.rates.language.terms import rate
from karush.plugins.rates.language.vocabulary import (
    accuracy,
    balanced_accuracy,
    churn,
    cost,
    error,
    f1,
    f_score,
    fnr,
    fpr,
    losses,
    npv,
    positive_rate,
    precision,
    recall,
    selection_rate,
    specificity,
    tnr,
    tpr,
    wins,
)
from karush.plugins.rates.problem import RateProblem
from karush.plugins.rates.trade_off.curves import TradeOff, TradeOffs
from karush.plugins.rates.trade_off.frontier import Frontier, frontier
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.logits_problem import LogitsProblem
from karush.toolkit.data import Dataset

__all__ = [
    "Alarm",
    "Assurance",
    "Audit",
    "AuditFinding",
    "AuditedRule",
    "BoundProblem",
    "Certificate",
    "Classifier",
    "Confusion",
    "Constraint",
    "Dataset",
    "Expression",
    "Finding",
    "Frontier",
    "LogitsProblem",
    "Outcome",
    "Prospect",
    "Rate",
    "RateProblem",
    "Ratio",
    "Requirement",
    "Surrogate",
    "TradeOff",
    "TradeOffs",
    "Verdict",
    "accuracy",
    "audit",
    "balanced_accuracy",
    "between",
    "churn",
    "cost",
    "cross_entropy",
    "demographic_parity",
    "equal_opportunity",
    "equalized_odds",
    "error",
    "f1",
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
    "npv",
    "parse",
    "positive_rate",
    "pr_auc",
    "precision",
    "rate",
    "recall",
    "roc_auc",
    "selection_rate",
    "specificity",
    "tnr",
    "tpr",
    "wins",
]
