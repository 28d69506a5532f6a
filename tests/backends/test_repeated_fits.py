import gc

import numpy as np
from tensorflow.python.eager.context import context
from tensorflow.python.framework.func_graph import FuncGraph

import karush as ks
from karush import flows, rates
from karush.backends.tensorflow import executables, execution


def compiled_functions():
    return {name for name in context().list_function_names() if name.startswith(executables.PREFIX)}


def live_graphs():
    gc.collect()
    return sum(type(each) is FuncGraph or FuncGraph in type(each).__bases__ for each in gc.get_objects())


def test_fits_of_one_shape_share_an_executable_but_not_their_data(monkeypatch):
    monkeypatch.setattr(execution, "_is_brief", lambda *_: False)

    def history(seed, floor):
        random = np.random.default_rng(seed)
        x, groups = random.normal(size=(200, 2)), {"g": random.random(200) < 0.3}
        problem = rates.RateProblem(rates.error(), [rates.recall(by="g") >= floor])
        options = {"steps": 20, "snapshots": 2, "on_infeasible": "keep", "backend": "tensorflow", "seed": seed}
        return rates.fit(ks.MLP(()), problem, x, x.sum(1) > random.normal(size=200), groups=groups, **options).history

    history(0, 0.7)
    before = compiled_functions()
    shared = history(1, 0.9)
    assert compiled_functions() == before != set()
    monkeypatch.setattr(executables, "PREFIX", "fresh")
    np.testing.assert_equal(dict(history(1, 0.9)), dict(shared))


def test_a_finished_fit_leaves_no_graph_behind(monkeypatch):
    monkeypatch.setattr(execution, "_is_brief", lambda *_: True)
    x, before = np.random.default_rng(0).normal(size=(100, 2)), live_graphs()
    flows.SplineFlow(2, layers=1, hidden=(4,)).fit(x, steps=2, backend="tensorflow")
    assert live_graphs() <= before
