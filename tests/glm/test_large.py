"""Tables that are large enough for the fit's short cuts, and those that come as files, streams or sparse matrices."""

import tracemalloc

import numpy as np
import pytest
import statsmodels.api as sm
import tensorflow as tf
import torch
from scipy import sparse

import karush as ks
from karush import glm

ROWS = 12_000


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    x, offset = random.normal([0, 0, 50], 1, (ROWS, 3)).astype("float32"), random.normal(0, 0.2, ROWS)
    y = random.poisson(np.exp(x @ [0.4, -0.3, 0.01] + offset)).astype(float)
    return {"x": x, "y": y, "offset": offset, "weights": random.integers(0, 3, ROWS).astype(float)}


def assert_same(result, expected):
    np.testing.assert_allclose(result.estimates, expected.estimates, rtol=1e-8, atol=1e-11)
    np.testing.assert_allclose(result.standard_errors, expected.standard_errors, rtol=1e-6)
    assert result.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-11)


@pytest.mark.parametrize(
    ("family", "theirs"),
    [
        (glm.Poisson(), sm.families.Poisson()),
        (glm.Bernoulli(), sm.families.Binomial()),
        (glm.Bernoulli("probit"), sm.families.Binomial(sm.families.links.Probit())),
        (glm.Gamma(), sm.families.Gamma(sm.families.links.Log())),
        (glm.Gaussian(), sm.families.Gaussian()),
    ],
)
def test_the_short_cuts_keep_every_figure(table, family, theirs):
    x = table["x"].astype(float)
    y = family.on_host().sample(x @ [0.4, -0.3, 0.01], np.random.default_rng(1))
    result, expected = glm.fit(x, y, family), sm.GLM(y, sm.add_constant(x), theirs).fit(tol=1e-12)
    np.testing.assert_allclose(result.estimates, expected.params, rtol=1e-6)
    np.testing.assert_allclose([result.intercept_standard_error, *result.standard_errors], expected.bse, rtol=1e-6)
    assert result.log_likelihood == pytest.approx(expected.llf, rel=1e-8)


def test_a_rare_level_that_the_subsample_misses_is_fitted_or_named(table):
    x, y = np.c_[table["x"], np.isin(np.arange(ROWS), [1, 2, 3])], table["y"].copy()
    y[1:4] = 40
    assert glm.fit(x, y, "poisson").predict(x[1:4]).sum() == pytest.approx(120)
    y[1:4] = 0
    with pytest.warns(UserWarning, match="separated by column 3,"):
        glm.fit(x, y, "poisson")


@pytest.mark.parametrize("source", ["torch", "tensorflow", "generator"])
def test_a_stream_gives_the_fit_of_its_rows(table, source):
    if source == "torch":
        stream = torch.utils.data.DataLoader(torch.utils.data.StackDataset(**table), 1000)
    elif source == "tensorflow":
        stream = tf.data.Dataset.from_tensor_slices(table).batch(1000)
    else:
        stream = ({name: column[at : at + 1700] for name, column in table.items()} for at in range(0, ROWS, 1700))
    assert_same(glm.fit(stream, family="poisson"), glm.fit(**table, family="poisson"))


@pytest.mark.parametrize(("dtype", "most_bytes_a_cell"), [("float32", 3.5), ("int8", 6)])
def test_a_mapped_file_is_never_held_whole(tmp_path, dtype, most_bytes_a_cell):
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.integers(0, 2, (150_000, 60), "int8").astype(dtype))
    x, y = np.load(tmp_path / "x.npy", "r"), random.poisson(1.0, 150_000)
    tracemalloc.start()
    result = glm.fit(x, y, "poisson", weights=np.arange(len(y)) > 0)
    predicted, peak = result.predict(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < most_bytes_a_cell * x.size
    assert_same(result, glm.fit(np.array(x[1:], float), y[1:], "poisson"))
    np.testing.assert_allclose(predicted[-3:], result.predict(np.array(x[-3:], float)), rtol=1e-6)


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
@pytest.mark.parametrize("family", ["poisson", "categorical"])
def test_a_sparse_matrix_gives_the_fit_of_its_dense_form(table, form, family):
    x, y = np.eye(6, dtype=bool)[np.arange(ROWS) // 7 % 6, 1:], table["y"].clip(0, 2)
    result, expected = (glm.fit(each, y, family, weights=table["weights"]) for each in (form(x), x))
    assert_same(result, expected)
    np.testing.assert_allclose(result.predict(form(x[:50])), expected.predict(x[:50]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("row", [0, 11_001])
def test_a_cell_that_is_not_finite_is_named(table, form, value, row):
    x = table["x"].copy()
    x[row, 1] = value
    for family in ("poisson", "gaussian", "negative_binomial"):
        with pytest.raises(ks.InputError, match=f"row {row}, column 1 is {value}"):
            glm.fit(form(x), table["y"], family)


def test_labels_are_needed(table):
    with pytest.raises(ks.InputError, match="needs labels"):
        glm.fit(iter([table["x"]]))
