"""Neither a sample nor a file gives away a customer who has many rows."""

import json

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

from karush import flows
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor, TableDensity
from karush.toolkit.data import Dataset, as_lazy
from karush.toolkit.tables import table as tables

pytestmark = pytest.mark.filterwarnings("ignore:.*'name' is left out")

RANDOM = np.random.default_rng(0)
CUSTOMERS = pd.DataFrame(
    {
        "name": [f"Person {number}" for number in range(60)],
        "salary": RANDOM.lognormal(10, 0.5, 60).round(2),
        "birth": np.datetime64("1950-01-01") + RANDOM.integers(18_000, size=60),
        "children": np.resize([0, 1, 2], 60),
    }
)
MONTHS = pd.concat([CUSTOMERS] * 40).assign(month=np.repeat(np.arange(40), 60), balance=RANDOM.normal(size=2400))
LABELS = MONTHS["balance"] + RANDOM.normal(size=2400)
SMALL = {"hidden": (8,), "steps": 3}


def stored_numbers(file):
    numbers = []
    with safe_open(file, "numpy") as opened:
        for text in opened.metadata().values():
            if text.startswith(("{", "[")):
                json.loads(text, parse_float=lambda number: numbers.append(float(number)))
        return np.concatenate([numbers, *(opened.get_tensor(key).ravel() for key in list(opened.keys()))])


def assert_holds_no_customer(model, file):
    model.save(file)
    assert b"Person" not in file.read_bytes()
    assert not np.isin(CUSTOMERS["salary"], stored_numbers(file)).any()


@pytest.mark.parametrize("dropped", [[], ["name"]])
@pytest.mark.parametrize("part_cells", [tables.PART_CELLS, 5000], ids=["whole", "in parts"])
def test_a_density_holds_no_customer(backend, dropped, part_cells, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "PART_CELLS", part_cells)
    model = TableDensity(**SMALL, backend=backend.name).fit(MONTHS.drop(columns=dropped))
    assert_holds_no_customer(model, tmp_path / "model.karush")
    samples = model.sample(1000, random_state=0)
    assert list(samples) == ["salary", "birth", "children", "month", "balance"]
    # Of the millions of amounts in cents, a draw hits a customer's about once in 50,000.
    assert np.isin(samples["salary"], CUSTOMERS["salary"]).sum() <= 1
    assert set(samples["children"]) == {0, 1, 2}


@pytest.mark.parametrize("options", [{}, {"density_weight": 0.1}], ids=["separate", "joint"])
@pytest.mark.parametrize("kind", [DIGLMRegressor, DIGLMClassifier])
def test_a_diglm_holds_no_customer(backend, kind, options, tmp_path):
    labels = LABELS if kind is DIGLMRegressor else LABELS > 0
    model = kind(layers=1, **SMALL, **options, backend=backend.name).fit(MONTHS, labels)
    assert_holds_no_customer(model, tmp_path / "model.karush")
    samples, _ = model.sample(1000, random_state=0)
    assert "name" not in samples
    assert np.isin(samples["salary"], CUSTOMERS["salary"]).sum() <= 1


def test_a_classifier_holds_no_customer(tmp_path):
    assert_holds_no_customer(ConstrainedClassifier().fit(MONTHS, LABELS > 0), tmp_path / "model.karush")


def test_declared_products_keep_their_levels_and_prices(backend):
    model = TableDensity(**SMALL, columns={"name": "categorical"}, backend=backend.name).fit(MONTHS)
    samples = pd.DataFrame(model.sample(200, random_state=0))
    assert len(samples.merge(CUSTOMERS, on=["name", "salary"])) == 200


def test_a_lookup_needs_five_individuals(backend, tmp_path):
    """In one town, only one customer has a bonus. In two others, all have the same."""
    town = MONTHS["children"].map({0: "Rom", 1: "Ulm", 2: "Oslo"})
    bonus = town.map({"Ulm": 10.0, "Oslo": 20.0}).mask(MONTHS.index == 0, 777.25)
    model = TableDensity(**SMALL, validation=0, backend=backend.name).fit(MONTHS.assign(town=town, bonus=bonus))
    model.save(tmp_path / "model.karush")
    assert 777.25 not in stored_numbers(tmp_path / "model.karush")
    bonuses = model.sample(50, given={"town": "Oslo"}, random_state=0)["bonus"]
    assert set(bonuses[~np.isnan(bonuses)]) == {20.0}


def test_a_flow_is_told_the_individuals(backend):
    x = MONTHS[["salary", "balance"]].to_numpy()

    def real_salaries(**options):
        flow = flows.SplineFlow(2, 1, hidden=(8,)).fit(x, steps=2, backend=backend.name, **options)
        return np.isin(flow.sample(200, seed=0)[:, 0], CUSTOMERS["salary"]).sum()

    assert real_salaries() == 200
    assert real_salaries(individuals=MONTHS["name"]) <= 1


@pytest.mark.parametrize("store", [np.asarray, as_lazy])
def test_whole_individuals_are_held_out(store):
    owners = np.tile(np.arange(50.0), 20)
    training, held_out = Dataset(store(owners[:, None]), individuals=owners).check().hold_out(190)
    assert (len(training), len(held_out)) == (800, 200)
    assert not np.isin(np.asarray(held_out.x), np.asarray(training.x)).any()
