"""torch on a CUDA device, beside the same work on the CPU."""

import copy

import numpy as np
import pytest
import torch
from nodes.reference import MinKL

import karush as ks
from karush import flows, nodes, ops, rates
from karush.backends.torch import cluster, executables
from karush.backends.torch.loops import GraphLoop
from karush.estimators import ConstrainedClassifier, DIGLMRegressor

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

RANDOM = np.random.default_rng(0)
X = np.column_stack([RANDOM.normal(size=(600, 2)), RANDOM.integers(0, 3, 600), RANDOM.poisson(50, 600)])
SCALED = (X - X.mean(0)) / X.std(0)
Y = (X[:, 0] + RANDOM.normal(size=600) > 0).astype(int)
PROBLEM = rates.RateProblem(
    rates.maximum(rates.fpr(), rates.fnr()) + rates.cross_entropy() - rates.roc_auc(),
    [rates.recall(by="g") >= 0.6, rates.precision() >= 0.7],
)
SHORT = {"groups": {"g": X[:, 2]}, "steps": 60, "snapshots": 4, "batch_size": 64, "on_infeasible": "keep"}


@pytest.fixture
def replays(monkeypatch):
    """Has "step" or "spline" for each replay."""
    calls, replay = [], executables.Executable.replay

    def noted(self):
        calls.append("step" if self.outputs is None else "spline")
        replay(self)

    monkeypatch.setattr(executables.Executable, "replay", noted)
    return calls


def like(device):
    return torch.zeros((), dtype=torch.float64, device=device)


def network(*middle):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), *middle, torch.nn.Tanh(), torch.nn.Linear(8, 1)).double()


def same_fits(model, y=Y, problem=PROBLEM, **options):
    there, here = (
        rates.fit(copy.deepcopy(model).to(device), problem, SCALED, y, **SHORT, **options) for device in ("cuda", "cpu")
    )
    for name in ("batch_objective", "multipliers", "violations"):
        np.testing.assert_allclose(there.history[name], here.history[name], atol=1e-5)
    np.testing.assert_array_equal(there.predict(SCALED), here.predict(SCALED))


@pytest.mark.parametrize("solver", ["proxy_lagrangian", "lagrangian", "augmented_lagrangian"])
def test_a_replayed_fit_equals_the_cpus(solver, replays):
    same_fits(network(torch.nn.BatchNorm1d(8)), solver=solver, weights=1 + Y, validation=0.3)
    assert replays.count("step") >= 45


def test_a_replayed_fit_of_three_classes_equals_the_cpus(replays):
    problem = rates.RateProblem(rates.error(), [rates.error(by="g") <= 0.45])
    same_fits(torch.nn.Linear(4, 3).double(), Y + (X[:, 1] > 1), problem)
    assert replays.count("step") >= 45


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training and torch.is_grad_enabled()
        return x if self.calls < 40 else 2 * x


@pytest.mark.parametrize(
    ("middle", "options"),
    [
        ([Counting()], {}),
        ([], {"optimizer": "adagrad"}),
        ([ks.as_layer(nodes.Sparsemax(), backend="torch")], {}),
        ([torch.nn.BatchNorm1d(8, momentum=None)], {}),
    ],
    ids=["own layer", "torch's optimiser", "node", "layer that waits"],
)
def test_a_step_that_a_graph_cannot_hold_runs_eagerly(middle, options, replays):
    same_fits(network(*middle), **options)
    assert not replays
    assert torch.rand(1000, device="cuda").std() > 0.2


def test_a_fit_goes_on_beside_a_kept_autograd_graph():
    model = network().cuda()
    kept = model(torch.tensor(SCALED, device="cuda")).sum()
    there, here = (rates.fit(each, PROBLEM, SCALED, Y, **SHORT) for each in (model, network()))
    np.testing.assert_allclose(there.history["batch_objective"], here.history["batch_objective"], atol=1e-5)
    assert kept.grad_fn


CHANGES = {
    "setting": lambda model: setattr(model[1], "negative_slope", model[1].negative_slope + 0.3),
    "hook": lambda model: model[0].weight.register_hook(torch.zeros_like),
    "move": lambda model: model.to(next(model.parameters()).device, torch.float32).double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callback_that_changes_the_model_is_followed(change):
    def history(device):
        model = network(torch.nn.LeakyReLU(0.1), torch.nn.BatchNorm1d(8)).to(device)
        return rates.fit(model, PROBLEM, SCALED, Y, callback=lambda _: CHANGES[change](model), **SHORT).history

    there, here = history("cuda"), history("cpu")
    for name in ("batch_objective", "objective"):
        np.testing.assert_allclose(there[name], here[name], atol=1e-5)


def test_a_flow_that_a_callback_moves_goes_on_learning():
    def history(device):
        flow = flows.SplineFlow(2, layers=2, hidden=(8,)).prepare(torch.tensor(X[:, :2], device=device))
        layer, held = ks.as_layer(flow), []

        def move(_):
            held.extend(each.data for each in flow.parameters())
            layer.cpu().to(device)

        optimizer = ks.Optimizer("adam", 2**-10)
        return flow.fit(X[:, :2], steps=90, optimizer=optimizer, callback=move).history["objective"]

    np.testing.assert_allclose(history("cuda"), history("cpu"), rtol=1e-6)


def test_a_classifier_and_a_node_follow_what_they_hold():
    classifier = rates.fit(model := network(torch.nn.BatchNorm1d(8)).cuda(), PROBLEM, SCALED, Y, **SHORT)
    decisions = classifier.predict(SCALED)
    model.cpu()
    np.testing.assert_array_equal(classifier.predict(SCALED), decisions)

    class Scaled(MinKL):
        def objective(self, x, u):
            return super().objective(x * factors, u)

    factors = torch.tensor([1.0, 2.0, 5.0], device="cuda")
    np.testing.assert_allclose(Scaled()(np.ones(3)), [1 / 8, 2 / 8, 5 / 8])


def test_graphs_of_many_shapes_keep_little_memory(replays):
    flow = flows.SplineFlow(4).build(like("cuda"))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for rows in np.repeat(range(20_000, 100_000, 8000), 3):
        flow.log_prob(torch.randn(rows, 4, dtype=torch.float64, device="cuda")).sum().backward()
    torch.cuda.empty_cache()
    assert replays
    assert torch.cuda.memory_reserved() - before < 1.3 * 2**30


def test_dropout_follows_the_seed_and_a_checkpoint(tmp_path, replays):
    def history(**options):
        model = network(torch.nn.Dropout(0.3)).cuda()
        return rates.fit(model, PROBLEM, SCALED, Y, **SHORT, **options).history["batch_objective"]

    whole = history()
    history(checkpoint=tmp_path, callback=lambda progress: progress.step == 30)
    np.testing.assert_allclose(history(checkpoint=tmp_path), whole, atol=1e-7)
    assert "step" in replays
    assert np.abs(history(seed=1) - whole).max() > 1e-3


@pytest.mark.parametrize("family", ["bernoulli", "negative_binomial"])
@pytest.mark.parametrize("layer", ["spline_coupling", "affine_coupling", "autoregressive_spline"])
def test_a_replayed_diglm_equals_the_cpus(family, layer, replays):
    def fit(device):
        model = ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,), layer=layer), family)
        options = {"steps": 90, "batch_size": 64, "optimizer": ks.Optimizer("adam", 2**-10)}
        return model.fit(torch.tensor(X, device=device), Y, density_weight=lambda done: 1 - done / 2, **options)

    there, here = fit("cuda"), fit("cpu")
    assert replays.count("step") >= 80
    assert all(each.is_cuda for each in there.parameters())
    np.testing.assert_allclose(there.history["objective"], here.history["objective"], rtol=1e-6)
    np.testing.assert_allclose(there.predict(torch.tensor(X, device="cuda")).numpy(force=True), here.predict(X), 1e-5)


@pytest.mark.parametrize("replayed", [True, False])
def test_no_step_waits_for_the_device(monkeypatch, replayed):
    run, chunks = GraphLoop.__call__, []

    def strictly(self, *arguments):
        chunks.append(self)
        torch.cuda.set_sync_debug_mode("error" if chunks.count(self) > 2 else "default")
        try:
            return run(self, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(GraphLoop, "__call__", strictly)
    if not replayed:
        monkeypatch.setattr(GraphLoop, "_capture", lambda *_: None)
    rates.fit(network().cuda(), PROBLEM, SCALED, Y, **SHORT)
    ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,))).fit(torch.tensor(X, device="cuda"), Y, steps=30)
    assert len(chunks) == 34


def test_replayed_splines_keep_their_values_and_derivatives(replays):
    def results(device):
        flow, found = flows.SplineFlow(2, hidden=(8,)).build(like(device), seed=0), []
        for call in range(6):
            random = np.random.default_rng(call)
            flow.load_state({name: x + random.normal(0, 0.02, x.shape) for name, x in flow.state().items()})
            x = torch.tensor(random.normal(size=(50, 2)), device=device, requires_grad=True)
            loss = flow.log_prob(x).sum() + flow.log_prob(2 * x).sum()
            gradients = torch.autograd.grad(loss, [x, *flow.parameters()], create_graph=call == 5)
            with torch.inference_mode():
                found += [loss, *gradients, flow.from_latent(x)[0]]
        return [ops.to_numpy(each) for each in (*found, *torch.autograd.grad(gradients[0].square().sum(), x))]

    for there, here in zip(results("cuda"), results("cpu"), strict=True):
        np.testing.assert_allclose(there, here, rtol=1e-7, atol=1e-9)
    assert replays


def test_numpy_rows_and_samples_come_from_the_device(monkeypatch):
    monkeypatch.setattr("karush.plugins.flows.tabular.table_model._DEVICE_CELLS", 1000)
    there = ks.DIGLM(flows.SplineFlow(4, layers=2, hidden=(8,))).fit(torch.tensor(X, device="cuda"), Y, steps=60)
    for method in (there.log_prob, there.predict, there.latent):
        np.testing.assert_allclose(method(X), method(torch.tensor(X)).numpy(force=True), atol=1e-8)
    drawn, rows = there.sample(3000, seed=0)[0], there.sample(3000, seed=0)[0]
    np.testing.assert_array_equal(drawn, rows)
    assert len(np.unique(drawn[:, 0])) == 3000
    assert (np.abs(drawn.mean(0) - X.mean(0)) < 0.2 * X.std(0)).all()
    assert (np.abs(drawn.std(0) / X.std(0) - 1) < 0.2).all()
    with pytest.raises(ks.InputError, match=r"row 0 is 2\.0"):
        there.loss(torch.tensor(X, device="cuda"), torch.full((600,), 2.0, device="cuda"))


@pytest.mark.parametrize(
    "node", [nodes.Sparsemax(), MinKL(), lambda x: nodes.QP()(x.diag_embed(), -x, G=x[:, None], h=x[:, :1])]
)
def test_a_node_copies_once_for_a_batch(node):
    def copies(samples):
        x = torch.rand(samples, 4, dtype=torch.float64, device="cuda").add(0.1).requires_grad_()
        for _ in range(3):
            with torch.profiler.profile() as profile:
                value = node(x)
                value.square().sum().backward()
        assert value.is_cuda
        return sum(event.name == "cudaStreamSynchronize" for event in profile.events())

    assert 0 < copies(5) == copies(500) <= 12


def test_torchs_default_device_places_estimators_and_loaded_models(tmp_path):
    with torch.device("cuda"):
        before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
        classifier = ConstrainedClassifier(subject_to=["recall() >= 0.9"], backend="torch").fit(X, Y)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
        assert DIGLMRegressor(backend="torch").fit(X, X[:, 0] + Y).score(X, X[:, 0] + Y) > 0.7
        flow = flows.SplineFlow(4).fit(X, steps=30, backend="torch")
        flow.save(tmp_path / "flow.karush")
        loaded = ks.load(tmp_path / "flow.karush", backend="torch")
        assert nodes.Sparsemax()(torch.ones(4)).is_cuda
        np.testing.assert_allclose(MinKL()(X[:, 3]), X[:, 3] / X[:, 3].sum())
    assert classifier.predict(X)[Y == 1].mean() >= 0.9
    assert all(each.is_cuda for each in (*flow.parameters(), *loaded.parameters()))
    np.testing.assert_array_equal(loaded.log_prob(X), flow.log_prob(X))


@pytest.mark.parametrize("engine", ["nccl", "cpu:gloo,cuda:nccl"])
def test_a_sum_over_nccl_keeps_the_device(engine, tmp_path):
    torch.distributed.init_process_group(engine, f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        for x in (torch.arange(3.0), torch.arange(6.0, device="cuda").reshape(2, 3).T):
            torch.testing.assert_close(cluster._sum(x), x)
    finally:
        torch.distributed.destroy_process_group()
