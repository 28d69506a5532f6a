"""No file or sample gives away a row, a huge sample is refused, and a layer's state is the whole fit."""

import copy
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import karush as ks
from karush import flows

VERSION_1 = Path(__file__).parents[1] / "files" / "version-1"


def numbers_in(path):
    with safe_open(path, "np") as file:
        text = re.findall(r"-?\d+\.?\d*(?:e[+-]?\d+)?", json.dumps(file.metadata()["karush"]))
        arrays = [file.get_tensor(name).ravel() for name in file.keys()]  # noqa: SIM118
    return np.concatenate([np.array(text, float), *arrays])


def matches(values, secrets):
    return [secret for secret in np.ravel(secrets) if np.isclose(values, secret, rtol=1e-11, atol=0).any()]


@pytest.mark.parametrize("copies", [1, 7])
def test_a_value_that_few_rows_hold_is_in_no_file_or_sample(backend, copies, tmp_path):
    random = np.random.default_rng(0)
    rows = 601
    x = np.c_[
        random.lognormal(11, 1, rows),
        random.integers(10**12, 10**13, rows),
        np.where(np.arange(rows) % 20, 0, random.integers(10**12, 10**13, rows)),
        random.integers(20, 60, rows),
        random.integers(3, size=rows),
        random.integers(3, size=rows),
        random.integers(12, size=rows) / 4,
        np.zeros(rows),
    ]
    planted = [918_273_645, 56_473.25, 192_837, 1.2345678, 31_415.9]
    x[1, 3:] = planted
    x[2, 4:] = planted[1:]
    y = random.normal(size=rows)
    weights = random.uniform(1, 2, rows)
    flow = flows.SplineFlow(8, 1, hidden=(4,), columns={4: "categorical", 6: "rounded"})
    model = ks.DIGLM(flow, "gaussian")
    model.fit(x[:501], y[:501], counts=np.full(501, copies), validation={"x": x[501:], "y": y[501:]}, steps=10)
    model.calibrate(x[501:], weights=weights[501:]).save(tmp_path / "model.karush")
    secrets = np.r_[planted, x[:, :3][x[:, :3] > 0], y, model.log_prob(x), weights[501:] / weights[501:].mean()]
    assert matches(x, planted) == planted
    assert matches(numbers_in(tmp_path / "model.karush"), secrets) == []
    assert np.intersect1d(model.sample(50_000, seed=0)[0], secrets).tolist() == []


def test_thresholds_keep_the_rank_of_every_held_out_row(backend):
    x = np.random.default_rng(0).normal(size=(199, 2))
    flow = flows.SplineFlow(2, 1).prepare(x).calibrate(x)
    ranks = flow.log_prob(x).argsort().argsort() + 1
    np.testing.assert_allclose(flow.calibration.p_values(flow.log_prob(x)), (1 + ranks) / 200)


@pytest.mark.parametrize("name", ["flow", "diglm"])
def test_an_old_file_is_saved_again_without_the_densities_of_its_rows(backend, name, tmp_path):
    old = ks.load(VERSION_1 / f"{name}.karush")
    old.save(tmp_path / "again.karush")
    scores = (old if name == "flow" else old.flow).calibration.scores
    assert len(matches(numbers_in(VERSION_1 / f"{name}.karush"), scores)) == len(scores)
    assert matches(numbers_in(tmp_path / "again.karush"), scores) == []


def test_categories_that_are_all_rare_are_refused():
    with pytest.raises(ks.InputError, match="column 0 is in 5 training rows"):
        flows.SplineFlow(1, columns={0: "categorical"}).prepare(np.arange(50) + 90_000)


def test_a_huge_sample_is_refused(backend):
    x = np.random.default_rng(0).normal(size=(50, 2))
    model = ks.DIGLM(flows.SplineFlow(2, 1)).prepare(x, x[:, 0] > 0)
    for draw in (
        model.flow.sample,
        model.sample,
        lambda rows: model.sample(rows, label=1),
        ks.DIGLMMixture([(1, model)]).sample,
        lambda rows: flows.diagnostics.marginals(model, x, samples=rows),
    ):
        with pytest.raises(ks.InputError, match="above the limit"):
            draw(10**11)


def fitted_on_mixed_columns(backend):
    random = np.random.default_rng(0)
    x = np.c_[random.normal(500, 100, 300), random.poisson(40, 300), random.integers(2, size=300)]
    model = ks.DIGLM(flows.SplineFlow(3, 1, hidden=(4,)), "categorical")
    return model.fit(x, random.choice([3, 5, 8], 300), steps=5, backend=backend), x


def assert_same_fit(found, expected, x):
    assert found.flow.kinds == expected.flow.kinds == ("continuous", "integer", "binary")
    assert found.family.classes == expected.family.classes
    for method in ("log_prob", "predict", "is_outlier"):
        np.testing.assert_array_equal(getattr(found, method)(x), getattr(expected, method)(x))


def test_a_state_dict_restores_the_fit_in_a_copy_of_an_unfitted_layer():
    model, x = fitted_on_mixed_columns("torch")
    file = io.BytesIO()
    torch.save(ks.as_layer(model).state_dict(), file)
    file.seek(0)
    layer = copy.deepcopy(ks.as_layer(ks.DIGLM(flows.SplineFlow(3, 1, hidden=(4,)), "categorical"), backend="torch"))
    layer.load_state_dict(torch.load(file, weights_only=True))
    assert_same_fit(layer.module, model, x)


def test_extra_state_and_variables_are_the_whole_fit(backend):
    model, x = fitted_on_mixed_columns(backend)
    other = ks.DIGLM(flows.SplineFlow(3, 1, hidden=(4,)), "categorical").build()
    other.load_extra_state(model.extra_state())
    assert_same_fit(other.load_state(model.state()), model, x)
