import numpy as np
import pytest

import karush as ks
from karush import flows, ops
from karush.plugins.flows.tabular import hold_out
from karush.toolkit.data import Dataset


def test_weights_do_not_put_a_row_on_both_sides_of_the_split():
    random = np.random.default_rng(1)
    x = random.normal(size=(2300, 6))
    y = x[:, 0] + random.normal(size=2300)
    model = ks.DIGLM(flows.SplineFlow(6, layers=2), "gaussian")
    model.fit(x[:300], y[:300], weights=np.full(300, 25), steps=300)
    low, high = model.interval(x[300:], 0.9)
    assert set(model.flow.kinds) == {"continuous"}
    assert model.is_outlier(x[300:], 0.05).mean() < 0.15
    assert np.mean((low < y[300:]) & (y[300:] < high)) > 0.8


@pytest.mark.parametrize(("levels", "shared"), [(3, True), (10**6, False)])
def test_equal_rows_are_split_only_in_a_coarse_table(levels, shared):
    x = np.repeat(np.random.default_rng(0).integers(levels, size=(200, 3)), 4, 0).astype(float)
    kept, held = (set(map(tuple, part.x)) for part in hold_out(Dataset(x).check(), 0.2))
    assert held <= kept if shared else (len(held), held & kept) == (40, set())


def test_samples_keep_a_sign_and_stay_shares(backend):
    random = np.random.default_rng(0)
    x = np.c_[random.exponential(size=(200, 2)) * [1, -1], random.beta(0.5, 0.5, 200), random.normal(size=200)]
    samples = flows.SplineFlow(4, layers=1).prepare(x).sample(20_000, seed=0)
    assert (samples.min(0) > 0).tolist() == [True, False, True, False]
    assert (samples.max(0) < [0, 0, 1, 1]).tolist() == [False, True, True, False]


@pytest.mark.parametrize(("spike", "digits"), [(-999.0, 0), (-999.0, 9), (100.1, 9)])
def test_a_pile_at_one_end_has_a_chance_of_its_own(backend, spike, digits, tmp_path):
    random = np.random.default_rng(0)
    x = np.where(random.random(1000) < 0.3, spike, random.normal(50, 10, 1000).round(digits))
    flows.SplineFlow(1, layers=1).prepare(x).save(tmp_path / "flow.karush")
    flow = ks.load(tmp_path / "flow.karush")
    samples = flow.sample(5000, seed=0)[:, 0]
    assert flow.kinds == ("inflated",)
    assert np.mean(samples == spike) == pytest.approx(np.mean(x == spike), abs=0.03)
    assert np.abs(samples[samples != spike] - 50).max() < 45
    narrow = np.float32([spike])
    for form in ([spike], narrow, narrow.astype(float), flow.backend.tensor(narrow)):
        assert np.exp(ops.to_numpy(flow.log_prob(form))) == pytest.approx(np.mean(x == spike), abs=0.01)


def test_held_out_rows_without_their_offset_are_refused():
    x = np.random.default_rng(0).normal(size=(30, 2))
    with pytest.raises(ks.InputError, match="dict of x, y and offset"):
        ks.DIGLM(flows.SplineFlow(2), "gaussian").fit(x, x[:, 0], offset=1.0, validation=(x, x[:, 0]))
