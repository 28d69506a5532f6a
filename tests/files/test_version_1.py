"""Files of format version 1, one of each kind of model, with the answers that they gave when they were saved.

Every later release must open them and answer alike, so they are never written again.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import karush as ks

FOLDER = Path(__file__).parent / "version-1"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
TABLE = pd.read_csv(FOLDER / "rows.csv", dtype={"zip": str})
X = np.column_stack([TABLE["test"], TABLE["height"].fillna(0), TABLE["job"] == "pilot"])


def answers(name, model):
    if name.endswith(("_classifier", "_regressor")):
        return {"predict": model.predict(TABLE), **model.details(TABLE)}
    if name == "flow":
        return {"log_prob": model.log_prob(X), "is_outlier": model.is_outlier(X), "history": model.history["objective"]}
    if name == "glm_result":
        return {"predict": model.predict(X), "standard_errors": model.standard_errors}
    if name.startswith("diglm"):
        return {"predict": model.predict(X), "log_prob": model.log_prob(X)}
    x = X[:, :1] if name == "thresholds" else X
    verdict = [model.verdict.objective, *model.verdict.violations.values()]
    return {"predict": model.predict(x, groups=TABLE), "verdict": verdict}


NOT_IN_VERSION_1 = {
    "AugmentedDIGLM",
    "PooledFlow",
    "AutoregressiveDensity",
    "TableDensity",
    "BoostedTrees",
    "LinearModel",
    "RowEstimates",
    "OutsideEstimator",
    "ScoreColumn",
    "ScikitLearnModel",
}


def test_every_kind_of_model_has_a_file():
    saveable = [spec for spec in ks.read_registry("karush") if spec.kind in ("model", "result", "flow")]
    kinds = {spec.load() for spec in saveable if issubclass(spec.load(), ks.Saveable)}
    in_files = {type(ks.load(path)) for path in FOLDER.glob("*.karush")}
    assert {kind.__name__ for kind in kinds ^ in_files} == NOT_IN_VERSION_1


@pytest.mark.parametrize("name", ANSWERS)
def test_it_opens_and_answers_as_it_did(name, backend):
    found = answers(name, ks.load(FOLDER / f"{name}.karush"))
    assert found.keys() == ANSWERS[name].keys()
    for what, expected in ANSWERS[name].items():
        is_float = isinstance(expected[0], float)
        assert np.asarray(found[what]).tolist() == (pytest.approx(expected, rel=1e-5) if is_float else expected), what
