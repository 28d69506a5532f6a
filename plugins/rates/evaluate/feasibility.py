"""When a fit counts as infeasible, and the words that tell the user why and what to try."""

from typing import NamedTuple

from karush.core.selector import TOLERANCE
from karush.plugins.rates.evaluate.certificate import Certificate
from karush.plugins.rates.evaluate.verdict import Verdict

_MAX_LISTED = 10
"""How many broken constraints a message names."""
_HOW_TO_KEEP = "on_infeasible='keep' returns that classifier."


class Infeasibility(NamedTuple):
    message: str
    constraints: tuple[str, ...]


def find_infeasibility(
    training: Verdict, validation: Verdict | None, certificate: Certificate | None
) -> Infeasibility | None:
    """None if the fit is feasible, as `Classifier.require_feasible` defines that."""
    assurance = training.assurance
    if assurance is not None and not assurance.broken:
        return None
    if assurance is not None and training.feasible:
        return _on_held_out_rows(assurance.refuted) if assurance.refuted else None
    for place, verdict in (("training", training), ("validation", validation)):
        if verdict is not None and verdict.broken:
            message = (
                f"No classifier was found that meets the constraints on the {place} rows. The closest breaks "
                f"{_list_broken(verdict)}. {_advice(verdict, certificate)} {_HOW_TO_KEEP}"
            )
            return Infeasibility(message, verdict.broken)
    return None


def _on_held_out_rows(refuted: tuple[str, ...]) -> Infeasibility:
    message = (
        "No classifier was found that meets the constraints on held-out rows, where the closest plainly "
        f"breaks {'; '.join(map(repr, refuted[:_MAX_LISTED]))}. Loosen them, or add features. {_HOW_TO_KEEP}"
    )
    return Infeasibility(message, refuted)


def _list_broken(verdict: Verdict) -> str:
    listed = []
    for name in verdict.broken[:_MAX_LISTED]:
        amount = max(verdict.violations[name], verdict.decisions.violations[name])
        listed.append(f"{name!r} by {amount:.3g}")
    if len(verdict.broken) > _MAX_LISTED:
        listed.append("...")
    return "; ".join(listed)


def _advice(verdict: Verdict, certificate: Certificate | None) -> str:
    if certificate and not certificate.certified:
        return (
            f"That counts the {certificate.rows:,.0f} rows that confidence= kept out of the fit. "
            "Loosen the constraints, add rows, or fit on all rows without confidence=."
        )
    if all(violation <= TOLERANCE for violation in verdict.violations.values()):
        return "They hold in expectation, but identical rows get one decision: pass key= to tell them apart."
    return "Loosen them, scale the features, or try more steps or a larger model."
