"""The fits that the tests run in one process and on two workers: `fits.py BACKEND FOLDER NAME...`."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np

import karush as ks
from karush import flows, rates
from karush.estimators import DIGLMClassifier, DIGLMRegressor

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(601, 3))
# Only the last rows are of the small group, so the first worker's shard and many of its batches have none.
SITE = np.where(np.arange(601) < 560, "large", "small")
Y = (X[:, 0] - (SITE == "small") + RANDOM.normal(0, 0.5, 601) > -0.3).astype(int)
X[:, 2] = SITE == "small"
WEIGHTS = RANDOM.integers(1, 4, 601)
PROBLEM = rates.RateProblem(
    0.1 * rates.cross_entropy() + rates.maximum(rates.fpr(), rates.fnr()),
    [rates.recall(by="site") >= 0.7, rates.precision() >= 0.8],
)
SHORT = {"steps": 40, "batch_size": 63}


def shard(*columns):
    team = ks.workers()
    return [np.array_split(column, team.size)[team.rank] for column in columns]


def outcome(classifier):
    history = classifier.history
    return {
        "multipliers": history["multipliers"],
        "violations": history["violations"],
        "rows": classifier.verdict.rows,
        "chances": classifier.decision_probability(X),
    }


def constrained(model, x, y, site, weights, problem=PROBLEM, **options):
    options |= {"groups": {"site": site}, "weights": weights, "snapshots": 4, "on_infeasible": "keep", **SHORT}
    return rates.fit(model, problem, x, y, **options)


def mlp():
    return ks.MLP((4,), inputs=3).build(dtype="float64", seed=ks.workers().rank)


def same_rows(_):
    seen = []

    class Watched(ks.MLP):
        def __call__(self, x):
            seen.append(x.shape[0])
            return super().__call__(x)

    found = outcome(constrained(Watched((4,), inputs=3).build(dtype="float64", seed=0), X, Y, SITE, WEIGHTS))
    return {**found, "ran on": [int(63 in seen), int(31 in seen or 32 in seen)]}


def shards(_):
    x, y, site, weights = shard(X, Y, SITE, WEIGHTS)
    stream = iter([{"x": x, "y": y, "groups": {"site": site}, "weights": weights}])
    problem = rates.RateProblem(maximize=rates.roc_auc(), subject_to=PROBLEM.subject_to)
    return outcome(rates.fit(mlp(), problem, stream, snapshots=4, validation=0.4, on_infeasible="keep", **SHORT))


def reordered(_):
    rows = np.roll(np.arange(601), 5 * ks.workers().rank)
    return outcome(constrained(mlp(), X[rows], Y[rows], SITE[rows], WEIGHTS[rows], selector="last"))


def diglm(_):
    x, y = shard(np.column_stack([X, np.round(20 * X[:, 1] ** 2)]), Y)
    flow = flows.SplineFlow(4, layers=1, hidden=(4,), columns={3: "integer"})
    model = ks.DIGLM(flow).fit(x, y, dtype="float64", steps=12, batch_size=63)
    return {"objective": model.history["objective"], "accuracy": model.history["accuracy"], **model.state()}


def regressor(_):
    model = DIGLMRegressor("flow", layers=1, hidden=(4,), steps=14).fit(X, np.abs(X[:, 0] + Y))
    return {"mean": model.predict(X[:20]), "log_prob": model.label_log_prob(X[:20], np.ones(20))}


def own_model():
    if ks.get_backend().name == "torch":
        import torch

        torch.manual_seed(ks.workers().rank)
        layers = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1)
        return torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    import keras

    layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    model.set_weights([np.random.default_rng(0).uniform(0.1, 1, each.shape) for each in model.get_weights()])
    return model


def whole(_):
    return outcome(constrained(own_model(), X, Y, SITE, WEIGHTS))


def resumed(folder, callback=None):
    steps = []
    # The other worker names no folder, or one of its own, as if they had no disk in common.
    own = folder / f"checkpoint-{ks.workers().rank}" if callback or ks.workers().is_chief else None
    callbacks = [lambda progress: steps.append(progress.step), callback]
    return outcome(constrained(own_model(), X, Y, SITE, WEIGHTS, checkpoint=own, callback=callbacks)) | {"steps": steps}


def killed(folder):
    def die(progress):
        if ks.workers().rank == 1 and progress.step == 20:
            os.kill(os.getpid(), signal.SIGKILL)

    resumed(folder, die)


def disagreeing(_):
    rank = ks.workers().rank
    own_rate = ks.Optimizer("sgd", 0.1, lambda _: 1 + rank)
    calls = {
        "seed": lambda: constrained(mlp(), X, Y, SITE, WEIGHTS, seed=rank),
        "table": lambda: DIGLMClassifier().fit(*shard(X, Y)),
        "length": lambda: constrained(mlp(), X, Y[rank:], SITE, WEIGHTS),
        "rate": lambda: constrained(mlp(), X, Y, SITE, WEIGHTS, optimizer=own_rate),
    }
    errors = {}
    for name, call in calls.items():
        try:
            call()
        except ks.KarushError as error:
            errors[name] = str(error)
    with ks.alone():
        return {**errors, "rows": constrained(mlp(), X[rank:], Y[rank:], SITE[rank:], None, seed=rank).verdict.rows}


def run(name, folder):
    return {key: np.asarray(value).tolist() for key, value in globals()[name](folder).items()}


if __name__ == "__main__":
    backend, folder, *names = sys.argv[1:]
    scope = contextlib.nullcontext()
    if backend == "tensorflow":
        import tensorflow as tf

        scope = tf.distribute.MultiWorkerMirroredStrategy().scope()
    with scope, ks.use_backend(backend):
        for name in names:
            Path(folder, f"{name}-{ks.workers().rank}.json").write_text(json.dumps(run(name, Path(folder))))
        # TensorFlow aborts a worker that outlives the chief's part in their work.
        ks.workers().sum(ks.get_backend().tensor([0.0]))
