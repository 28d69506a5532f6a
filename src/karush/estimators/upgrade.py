"""Brings the record of a `ConstrainedClassifier` from file format 1 to the present one."""

from karush.core.storage import Record


def upgrade_version_1(record: Record) -> Record:
    """Version 1 had a network, or thresholds on an outside estimator, and no margins."""
    options = record["options"]
    fitted = record["fitted"]
    if record["probe"] is None:
        model = "network"
        inputs = "network"
        solver = options.get("solver")
    else:
        model = "auto"
        inputs = "as given" if record["encoder"] is None else "one-hot"
        solver = options.get("solver") or "thresholds"
    added: Record = {
        "withheld_columns_": [] if options["use_groups"] else list(fitted["groups_"]),
        "_inputs": inputs,
        "_label_model": None,
        "_reference_inputs": None,
    }
    return {
        **record,
        "options": {**options, "model": model, "assurance": None, "solver": solver},
        "fitted": {**fitted, **added},
    }
