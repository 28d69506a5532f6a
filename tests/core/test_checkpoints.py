"""A checkpoint resumes the call that wrote it, and no other."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import karush as ks
from karush import flows, glm, ops, rates
from karush.toolkit.training import fingerprint

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 2))
Y = (X[:, 0] + RANDOM.normal(size=200) > 0).astype(float)
REFUSED = "other data, settings or model"


class Penalty(ks.IterativeSolver):
    """Its setting is in no field that Karush could list."""

    def __init__(self, strength):
        self.strength = strength

    def init(self, problem):
        return {}

    def step(self, state, evaluation):
        violations = evaluation.violations
        return evaluation.loss(ops.concat([ops.ones((1,), violations), self.strength * ops.relu(violations)])), state


def solve(folder, *, ridge=0.1, bound=1.0, strength=10.0, goal=None, end=0.0, activation="tanh", seed=0, stop=None):
    model = ks.MLP((4,), inputs=2, activation=activation).build(seed=seed)
    problem = ks.FunctionProblem(
        model.parameters(),
        lambda batch: ops.mean((model(batch["x"]) - batch["goal"]) ** 2) + ridge * ops.sum(model.parameters()[0] ** 2),
        inequalities={"small": lambda batch: ops.mean(model(batch["x"])) - bound},
        data={"x": X.astype("float32")},
    )
    problem.schedules = {"goal": goal or (lambda done: 1.0)}
    optimizer = ks.Optimizer("adam", 0.05, ks.schedules.Linear(1, end))
    settings = {"steps": 8, "snapshots": 4, "batch_size": 50, "callback": lambda at: at.step == stop}
    before = model.state()
    try:
        return Penalty(strength).solve(problem, ks.Training(optimizer=optimizer, checkpoint=folder, **settings))
    except ks.InputError:
        np.testing.assert_equal(model.state(), before)
        raise


def test_a_setting_that_nobody_listed_is_noticed(backend, tmp_path):
    whole = solve(None)
    solve(tmp_path, stop=4)
    changes = [
        ({"ridge": 0.101}, "the loss"),
        ({"bound": 1.01}, "the loss"),
        ({"activation": "silu"}, "the model"),
        ({"strength": 11.0}, "the solver"),
        ({"goal": lambda done: 1.0 if done < 0.8 else 2.0}, "a schedule"),
        ({"end": 0.01}, "a schedule"),
    ]
    for change, cause in changes:
        with pytest.raises(ks.InputError, match=f"{REFUSED}.*{cause}"):
            solve(tmp_path, **change)
    # Other initial values do not make it another fit.
    np.testing.assert_equal(solve(tmp_path, seed=1).snapshots, whole.snapshots)


def test_another_machine_resumes_the_same_fit_only(backend, tmp_path, monkeypatch):
    solve(tmp_path)
    monkeypatch.setattr(fingerprint.platform, "node", lambda: "another")
    solve(tmp_path, ridge=0.1001)
    with pytest.raises(ks.InputError, match=REFUSED):
        solve(tmp_path, activation="relu")


def test_a_loss_with_unseeded_noise_resumes(tmp_path):
    u = ks.get_backend(backend="torch").variable(np.zeros(50))
    random = np.random.default_rng(0)
    problem = ks.FunctionProblem([u], lambda _: ops.sum(ops.square(ops.subtract(u, random.normal(size=50)))))
    solver = ks.create("solver", "gradient")
    solver.solve(problem, ks.Training(steps=4, checkpoint=tmp_path, callback=lambda at: at.step == 2))
    steps = []
    solver.solve(problem, ks.Training(steps=4, checkpoint=tmp_path, callback=lambda at: steps.append(at.step)))
    assert steps == [3, 4]


def own_model_and_optimizer(backend, rate=0.05, momentum=0.9, dropout=0.2, activation="ReLU"):
    if backend.name == "torch":
        import torch

        layers = [getattr(torch.nn, activation)(), torch.nn.Dropout(dropout)]
        model = torch.nn.Sequential(torch.nn.Linear(2, 8), *layers, torch.nn.Linear(8, 1))
        return model, torch.optim.SGD(model.parameters(), rate, momentum)
    import keras

    layers = [keras.layers.Activation(activation.lower()), keras.layers.Dropout(dropout)]
    model = keras.Sequential([keras.layers.Dense(8), *layers, keras.layers.Dense(1)])
    return model, keras.optimizers.SGD(rate, momentum)


def test_the_frameworks_own_layers_and_optimizer_count(backend, tmp_path):
    def fit(callback=None, **options):
        model, optimizer = own_model_and_optimizer(backend, **options)
        problem = rates.RateProblem("error()", ["recall() >= 0.6"])
        settings = {"steps": 6, "snapshots": 3, "on_infeasible": "keep", "callback": callback}
        return rates.fit(model, problem, X, Y, optimizer=optimizer, checkpoint=tmp_path, **settings)

    fit(lambda at: at.step == 4)
    for change in ({"rate": 0.06}, {"momentum": 0.8}, {"dropout": 0.4}, {"activation": "Tanh"}):
        with pytest.raises(ks.InputError, match=REFUSED):
            fit(**change)
    steps = []
    fit(lambda at: steps.append(at.step))
    assert steps == [6]


def test_a_diglms_penalty_link_and_density_weight_count(backend, tmp_path):
    def fit(link="logit", **options):
        model = ks.DIGLM(flows.SplineFlow(2, layers=1, hidden=(4,)), glm.Bernoulli(link))
        return model.fit(X, Y, steps=3, checkpoint=tmp_path, **options)

    first = fit()
    for change in ({"penalty": 2.0}, {"link": "probit"}, {"density_weight": 0.123}):
        with pytest.raises(ks.InputError, match=REFUSED):
            fit(**change)
    np.testing.assert_array_equal(fit().predict(X), first.predict(X))


def test_a_folder_of_an_earlier_release_is_refused_and_left_alone(backend, tmp_path):
    path = tmp_path / "latest.safetensors"
    save_file({"count": np.array(1), "identity": np.zeros(32, np.uint8)}, path)
    with pytest.raises(ks.InputError, match="another release"):
        solve(tmp_path)
    assert list(tmp_path.iterdir()) == [path]
