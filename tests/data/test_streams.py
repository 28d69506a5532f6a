import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import torch
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score, roc_auc_score

import karush as ks
from karush import flows, glm, rates
from karush.plugins.flows.tabular import hold_out
from karush.toolkit.data import Dataset, lazy

PROBLEM = rates.RateProblem(rates.error(), {"even": rates.recall(by="site") >= rates.recall() - 0.02})


def people(rows, seed=0):
    random = np.random.default_rng(seed)
    x, north = random.normal(size=(rows, 4)).astype("float32"), random.random(rows) < 0.3
    y = (x[:, 0] + north * x[:, 1] + random.normal(0, 0.7, rows) > 0.3).astype(int)
    x[:, 3] = north
    return x, y, np.where(north, "nörth", "south")


def loader(backend, x, y, site):
    if backend.name == "torch":
        rows = [(*row, {"site": str(name)}) for *row, name in zip(x, y, site, strict=True)]
        return torch.utils.data.DataLoader(rows, batch_size=700)
    return tf.data.Dataset.from_tensor_slices((x, y, {"site": site.astype(object)})).batch(700)


def in_batches(**columns):
    rows = len(columns["x"])
    return ({name: column[at : at + 900] for name, column in columns.items()} for at in range(0, rows, 900))


def counted_violations(decisions, y, site, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    overall = recall_score(y, decisions, sample_weight=weights)
    return {
        f"even [site={name}]": overall - 0.02 - recall_score(y, decisions, sample_weight=weights * (site == name))
        for name in np.unique(site)
    }


def fit(*data, problem=PROBLEM, **options):
    return rates.fit(ks.MLP(()), problem, *data, **{"steps": 150, "snapshots": 5, "batch_size": 256, **options})


def test_a_loader_gives_the_fit_of_its_arrays(backend):
    x, y, site = people(3000)
    streamed, held = fit(loader(backend, x, y, site)), fit(x, y, groups={"site": site})
    assert streamed.verdict == held.verdict == held.evaluate(loader(backend, x, y, site))
    np.testing.assert_array_equal(streamed.predict(loader(backend, x, y, site)), held.predict(x))


def test_a_loader_that_shuffles_still_gives_one_fit_for_a_seed():
    x, y, _ = people(600)
    shuffled = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 64, shuffle=True)
    first, second = (fit(shuffled, problem=rates.RateProblem(rates.error())) for _ in range(2))
    np.testing.assert_array_equal(first.history["batch_objective"], second.history["batch_objective"])


def test_a_stream_of_frames_keeps_their_column_names():
    x, y, _ = people(600)
    frame = pd.DataFrame(x, columns=list("abcd")).astype({"d": bool})
    found = fit(iter([(frame[:300], y[:300]), (frame[300:], y[300:])]), problem=rates.RateProblem(rates.error()))
    np.testing.assert_array_equal(found.predict(frame[list("dcba")]), found.predict(x))
    plain = glm.fit(iter([(frame, y)]))
    np.testing.assert_allclose(plain.predict(frame[list("dcba")]), plain.predict(x), atol=1e-6)
    with pytest.raises(ks.InputError, match="the first held"):
        fit(iter([(frame, y), (frame[list("dcba")], y)]))


def test_rows_beyond_memory_are_counted_exactly_from_any_source(backend, little_memory, tmp_path):
    x, y, site = people(12_000)
    order = np.lexsort((y, site))
    x, y, site = x[order], y[order], site[order]
    np.save(tmp_path / "x.npy", x)
    mapped = fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, groups={"site": site})
    decisions = mapped.predict(x)
    assert mapped.verdict.decisions.violations == pytest.approx(counted_violations(decisions, y, site), abs=1e-12)
    assert mapped.verdict.decisions.objective == pytest.approx(np.mean(decisions != y))
    assert mapped.verdict.objective < 0.25
    assert fit(loader(backend, x, y, site)).verdict == mapped.verdict
    assert mapped.evaluate(sparse.csr_array(x), y, groups={"site": site}) == mapped.verdict


@pytest.mark.filterwarnings("ignore:The classifier meets")
def test_splits_weights_and_certificates_beyond_memory(backend, little_memory):
    x, y, site = people(20_000)
    weights = np.random.default_rng(0).integers(0, 3, len(x))
    found = fit(x, y, groups={"site": site}, counts=weights, validation=0.3, confidence=0.9, on_infeasible="keep")
    counted = counted_violations(found.predict(x), y, site, weights)
    assert found.verdict.decisions.violations == pytest.approx(counted, abs=1e-12)
    assert found.certificate.rows == pytest.approx(0.4 * weights.sum(), rel=0.03)
    with pytest.raises(ks.InputError, match="used in the fit"):
        found.certify(x, y, groups={"site": site}, counts=weights)
    fresh = people(6000, seed=1)
    assert found.certify(*fresh[:2], groups={"site": fresh[2]}).rows == 6000


def test_criteria_and_thresholds_beyond_memory(backend, little_memory):
    x, y, site = people(6000)
    ranked = fit(in_batches(x=x, y=y), problem=rates.RateProblem(maximize=rates.roc_auc()), selector="last")
    assert ranked.verdict.objective == pytest.approx(roc_auc_score(y, ranked.model(x)[:, 0]), abs=1e-6)
    fixed = rates.fit(LogisticRegression().fit(x, y), PROBLEM, loader(backend, x, y, site), solver="thresholds")
    decisions = fixed.predict(x, groups={"site": site})
    assert fixed.verdict.decisions.violations == pytest.approx(counted_violations(decisions, y, site), abs=1e-12)


def test_memory_does_not_grow_with_the_rows(backend, little_memory, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_ROWS", 8000)
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 2**18)

    def peak(rows):
        stream = ((x, y, {"site": site == "south"}) for x, y, site in (people(5000, at) for at in range(rows // 5000)))
        tracemalloc.start()
        try:
            assert fit(stream, steps=20, snapshots=2, on_infeasible="keep").verdict.rows == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    before = peak(100_000)
    assert peak(800_000) - before < 700_000 * 2


def test_a_flow_beyond_memory_learns_the_density_and_rare_levels(backend, little_memory):
    random = np.random.default_rng(0)
    x = np.column_stack([np.sort(random.normal(5, 2, 30_000)), random.integers(0, 2, 30_000)])
    x[12_345, 1] = 7
    flow = flows.SplineFlow(2, layers=1, hidden=(8,), columns={1: "categorical"}).fit(in_batches(x=x), steps=60)
    entropy = np.log(2 * np.sqrt(2 * np.pi * np.e)) + np.log(2)
    assert -flow.log_prob(x).mean() == pytest.approx(entropy, abs=0.03)
    assert flow.model.layout.columns[1].levels == (0, 1, 7)
    assert flow.is_outlier(x).mean() == pytest.approx(0.05, abs=0.025)


def test_a_diglm_takes_a_stream_and_a_map(backend, little_memory, tmp_path):
    random = np.random.default_rng(0)
    x, offset = random.normal(size=(9000, 2)).astype("float32"), random.normal(0, 0.3, 9000)
    y = np.where(random.random(9000) < 0.2, np.nan, random.poisson(np.exp(0.5 * x[:, 0] + offset)))
    weights = random.integers(0, 3, 9000)
    np.save(tmp_path / "x.npy", x)

    def fitted(*data, **options):
        return ks.DIGLM(flows.SplineFlow(2, layers=1, hidden=(8,)), "poisson").fit(*data, steps=90, **options)

    streamed = fitted(in_batches(x=x, y=y, offset=offset, weights=weights))
    mapped = fitted(np.load(tmp_path / "x.npy", mmap_mode="r"), y, offset=offset, weights=weights)
    np.testing.assert_array_equal(streamed.predict(x, offset=0.0), mapped.predict(x, offset=0.0))
    assert np.abs(np.log(mapped.predict(x, offset=0.0)) - 0.5 * x[:, 0]).mean() < 0.1


def test_copies_of_a_held_out_row_do_not_train(little_memory):
    x = np.tile(np.random.default_rng(0).normal(size=(500, 2)), (40, 1))
    training, held = hold_out(Dataset(x).check(), None)
    assert len(held.x) > 100
    assert not np.isin(np.asarray(training.x), held.x).any()


X, Y, SITE = people(40)
BAD_STREAMS = {
    "not of single rows": lambda: tf.data.Dataset.from_tensor_slices((X, Y)),
    "never ends": lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).repeat(),
    "gave no rows": lambda: iter(()),
    "Did you mean 'weights'": lambda: iter([{"x": X, "y": Y, "weight": Y}]),
    "groups is a dict": lambda: iter([(X, Y, SITE)]),
    "the first held": lambda: iter([(X, Y), (X,)]),
    "and later of": lambda: iter([(X, Y), (X[:, :2], Y)]),
    "as many rows each": lambda: iter([(X, Y[1:])]),
    "make it a dict": lambda: iter([(X, Y, {"site": SITE}, Y)]),
    "dense array": lambda: tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1.0], [1.0, 2.0]])).batch(2),
    "in a DataLoader": lambda: torch.utils.data.TensorDataset(torch.tensor(X)),
    "iter.batches": lambda: [(X, Y)],
    "with replacement": lambda: torch.utils.data.DataLoader(X, sampler=torch.utils.data.WeightedRandomSampler(Y, 9)),
    "Batch 1 holds": lambda: iter([({"a": X}, Y), ({"a": X[:, :1]}, Y)]),
}


@pytest.mark.parametrize("message", BAD_STREAMS)
def test_a_bad_stream_is_refused_with_its_cause(message):
    with pytest.raises(ks.InputError, match=message):
        fit(BAD_STREAMS[message]())


def test_columns_beside_a_stream_are_refused():
    with pytest.raises(ks.InputError, match="y belongs in its batches"):
        fit(iter([X]), Y)
    with pytest.raises(ks.InputError, match="y='bernoulli'"):
        glm.fit(iter([(X, Y)]), "bernoulli")


def test_an_array_mask_follows_a_large_array_and_is_refused_beside_a_stream(little_memory):
    x, y, site = people(6000)
    problem = rates.RateProblem(rates.error(), {"north": rates.recall(where=site != "south") >= 0.8})
    found = fit(x.astype(">f4"), y, problem=problem)
    recall = recall_score(y, found.predict(x), sample_weight=site != "south")
    assert found.verdict.decisions.violations["north"] == pytest.approx(0.8 - recall, abs=1e-12)
    with pytest.raises(ks.InputError, match="Put it among the groups"):
        fit(in_batches(x=x, y=y), problem=problem)


def test_a_frontier_reads_its_generators_once():
    x, y, _ = people(900)
    streams = {"x": in_batches(x=x, y=y), "validation": in_batches(x=x[:500], y=y[:500])}
    found = rates.frontier(
        ks.MLP(()),
        lambda floor: rates.RateProblem(rates.error(), [rates.recall() >= floor]),
        bounds=[0.8, 0.9],
        steps=50,
        **streams,
    )
    assert [(each.verdict.rows, each.validation_verdict.rows) for each in found.classifiers] == [(900, 500)] * 2


@pytest.mark.parametrize(
    "run", [lambda x, y, site: fit(x, y, groups={"site": site}), lambda x, *_: flows.SplineFlow(4).fit(x)]
)
def test_a_bad_cell_beyond_memory_is_named_by_its_row(little_memory, run):
    x, y, site = people(6000)
    x[5432, 2] = np.nan
    with pytest.raises(ks.InputError, match="row 5432, column 2"):
        run(x, y, site)
