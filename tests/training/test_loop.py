import io
import sys

import numpy as np
import pytest

import karush as ks
from karush import ops
from karush.toolkit.training import snapshots
from karush.toolkit.training.batches import Minibatches

SOLVER = ks.create("solver", "gradient")
VALUES = np.arange(10.0)


def mean_problem(backend, values=VALUES):
    u = backend.variable(np.zeros(1))
    return ks.FunctionProblem([u], lambda batch: ops.mean(ops.square(batch["v"] - u)) / 2, data={"v": values})


def path_of(problem, **settings):
    run = SOLVER.solve(problem, ks.Training(**settings))
    return np.array([snapshot[0][0] for snapshot in run.snapshots]), run


def test_every_row_is_used_equally_often():
    source = Minibatches({"v": VALUES}, 4, (0, 0))
    drawn = source.draw(range(15))["rows"]
    assert np.bincount(drawn.ravel()).tolist() == [6] * 10
    np.testing.assert_array_equal(source.draw(range(7, 9))["rows"], drawn[7:9])


def test_minibatches_and_the_rate_schedule_reach_each_step(backend):
    optimizer = ks.Optimizer("sgd", 0.5, ks.schedules.Linear(1, 0))
    path, _ = path_of(mean_problem(backend), steps=6, snapshots=6, batch_size=3, optimizer=optimizer, seed=4)
    wanted = [0.0]
    for step, rows in enumerate(Minibatches({"v": VALUES}, 3, (4, 0)).draw(range(6))["rows"]):
        wanted.append(wanted[-1] + 0.5 * (1 - step / 6) * (VALUES[rows].mean() - wanted[-1]))
    np.testing.assert_allclose(path, wanted[1:], rtol=1e-6)


@pytest.mark.parametrize(
    "optimizer",
    [ks.Optimizer(name, 0.1) for name in ("adam", "adagrad", "rmsprop")]
    + [ks.Optimizer("adam", 0.1, weight_decay=0.5), ks.Optimizer("sgd", 0.1, clip_norm=2.0)],
)
def test_an_optimizer_follows_torchs_own(backend, optimizer):
    import torch

    u = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    kinds = {"adam": torch.optim.AdamW, "adagrad": torch.optim.Adagrad, "rmsprop": torch.optim.RMSprop}
    reference = kinds.get(optimizer.name, torch.optim.SGD)([u], 0.1, weight_decay=optimizer.weight_decay)
    for _ in range(20):
        u.grad = (u.detach() - 4.5).clamp(min=-(optimizer.clip_norm or 99))
        reference.step()
    assert path_of(mean_problem(backend), steps=20, optimizer=optimizer)[0][-1] == pytest.approx(u.item(), rel=1e-4)


def test_a_problems_schedule_is_judged_at_its_final_value(backend):
    u = backend.variable(np.zeros(1))
    problem = ks.FunctionProblem([u], lambda batch: ops.square(u[0] - batch["goal"]) / 2)
    problem.schedules = {"goal": ks.schedules.Linear(0, 8)}
    path, run = path_of(problem, steps=4, optimizer=ks.Optimizer("sgd", 1.0))
    np.testing.assert_allclose(path, [0, 2, 4, 6])
    np.testing.assert_allclose(run.history["objective"], (path - 8) ** 2 / 2)


def test_validation_rows_judge_the_snapshots(backend):
    held = {"v": backend.tensor(np.array([2.0]))}
    path, run = path_of(
        mean_problem(backend), steps=10, snapshots=4, validation=held, optimizer=ks.Optimizer("sgd", 0.1)
    )
    assert run.history["step"].tolist() == [2, 5, 7, 10]
    np.testing.assert_allclose(run.candidates.objectives, (path - 2) ** 2 / 2)
    assert ks.create("selector", "best").select(run.candidates).argmax() == 1


def test_a_callback_sees_each_snapshot_and_can_stop_the_fit(backend):
    seen = []
    callbacks = [lambda at: seen.append((at.step, at.steps)), lambda at: at.step == 6]
    _, run = path_of(mean_problem(backend), steps=12, snapshots=4, callback=callbacks)
    assert seen == [(3, 12), (6, 12)]
    assert len(run.candidates) == 2


def test_spilled_snapshots_keep_their_values(backend, monkeypatch):
    wanted, _ = path_of(mean_problem(backend), steps=5)
    monkeypatch.setattr(snapshots, "MEMORY_BUDGET", 8)
    problem = mean_problem(backend)
    problem.buffers = [backend.variable(np.ones(3), trainable=False)]
    path, run = path_of(problem, steps=5)
    np.testing.assert_array_equal(path, wanted)
    assert [isinstance(each[0].base, np.memmap) for each in run.snapshots] == [False, False, True, True, True]
    assert run.snapshots[-1][1] is run.snapshots[0][1]


@pytest.mark.parametrize("name", ["adam", "rmsprop"])
def test_a_checkpoint_resumes_exactly(backend, tmp_path, name):
    settings = {
        "steps": 12,
        "snapshots": 4,
        "batch_size": 3,
        "optimizer": ks.Optimizer(name, 0.3, ks.schedules.Cosine()),
    }
    wanted, _ = path_of(mean_problem(backend), **settings)
    path_of(mean_problem(backend), checkpoint=tmp_path, callback=lambda at: at.step == 6, **settings)
    for _ in range(2):
        np.testing.assert_array_equal(path_of(mean_problem(backend), checkpoint=tmp_path, **settings)[0], wanted)
    with pytest.raises(ks.InputError, match="other data"):
        path_of(mean_problem(backend, VALUES + 1), checkpoint=tmp_path, **settings)
    (tmp_path / "snapshot-2.safetensors").write_bytes(b"cut")
    with pytest.raises(ks.InputError, match=r"snapshot-2.*damaged"):
        path_of(mean_problem(backend), checkpoint=tmp_path, **settings)


def test_a_long_loop_matches_a_short_one(backend):
    """On TensorFlow, only the long one runs under XLA."""
    short, long = (
        path_of(
            mean_problem(backend), steps=steps, snapshots=steps // 10, batch_size=3, callback=lambda at: at.step == 30
        )[0]
        for steps in (30, 100_000)
    )
    np.testing.assert_allclose(short, long, rtol=1e-6)


def test_divergence_is_an_error(backend):
    with pytest.raises(ks.SolveError, match="diverged"):
        path_of(mean_problem(backend), steps=400, snapshots=1, optimizer=ks.Optimizer("sgd", 1000.0))


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_progress_bar_is_only_for_terminals(backend, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    path_of(mean_problem(backend), steps=4)
    assert ("Training" in stream.getvalue()) == is_terminal
