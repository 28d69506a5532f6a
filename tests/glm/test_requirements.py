"""Requirements on a GLM, against cvxpy where the problem is convex and against SciPy where it is not."""

import subprocess
import sys

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import karush as ks
from karush import glm

ROWS = 300
BANDS = ["<5", "5-10", "10-20", "20+"]
RANDOM = np.random.default_rng(0)
BAND = RANDOM.integers(4, size=ROWS)
SEX = RANDOM.choice(["f", "m"], ROWS)
AGE = RANDOM.normal(10 + (SEX == "m"), 1)
FRAME = pd.DataFrame({"age": AGE, "band": np.take(BANDS, BAND), "noise": RANDOM.normal(size=ROWS)})
X = np.c_[np.ones(ROWS), AGE, np.eye(4)[BAND, 1:], FRAME.noise]
Y = RANDOM.poisson(np.exp(X @ [4, -0.3, 0.6, 0.2, 0.9, 0]))
FEMALE = (SEX == "f") / (SEX == "f").sum()
MALE = (SEX == "m") / (SEX == "m").sum()


def fit(requirements, family="poisson", **options):
    return glm.fit(FRAME, Y, family, subject_to=requirements, groups={"sex": SEX}, **options)


def convex_fit(constraints, family, penalty):
    b = cp.Variable(6)
    loss = cp.sum(cp.exp(X @ b)) - Y @ X @ b if family == "poisson" else cp.sum_squares(Y - X @ b) / 2
    objective = cp.Minimize(loss / ROWS + penalty * (cp.norm1(b[1:]) / 2 + cp.sum_squares(b[1:]) / 4))
    cp.Problem(objective, constraints(b)).solve("CLARABEL", tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    return b, objective


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("penalty", [0.0, 0.2])
@pytest.mark.parametrize(
    ("family", "requirement", "constraints"),
    [
        ("poisson", "coefficient('age') >= 0", lambda b: [b[1] >= 0]),
        ("poisson", "increasing('band')", lambda b: [b[2] >= 0, b[3] >= b[2], b[4] >= b[3]]),
        ("poisson", "decreasing('band', order=['5-10', '20+'])", lambda b: [b[4] <= b[2]]),
        ("poisson", "0 <= coefficient('intercept') <= 2", lambda b: [b[0] >= 0, b[0] <= 2]),
        ("poisson", "coefficient('band[20+]') == 3 * coefficient('band', '5-10')", lambda b: [b[4] == 3 * b[2]]),
        (
            "poisson",
            "mean_prediction(where={'sex': 'f'}) <= mean_label() / 2",
            lambda b: [FEMALE @ cp.exp(X @ b) <= Y.mean() / 2],
        ),
        (
            "gaussian",
            "abs(mean_prediction(where={'sex': 'm'}) - mean_prediction(where={'sex': 'f'})) <= 0.1",
            lambda b: [cp.abs((MALE - FEMALE) @ X @ b) <= 0.1],
        ),
    ],
)
def test_constrained_fits_match_cvxpy(family, requirement, constraints, penalty):
    result = fit([requirement, "coefficient('noise') <= 5"], family, penalty=penalty, l1_ratio=0.5)
    b, objective = convex_fit(constraints, family, penalty)
    # Clarabel's exponential cone gives about six digits, so the objective and the constraints are checked too.
    assert_allclose(result.estimates, b.value, atol=1e-5)
    optimum = objective.value
    b.value = result.estimates
    assert objective.value <= optimum + 1e-10
    assert all(constraint.violation() < 1e-10 for constraint in constraints(b))
    assert result.active == (requirement,)


def test_equal_mean_prices_under_a_log_link_match_scipy():
    result = fit(
        [
            "mean_prediction(where={'sex': 'f'}) == mean_prediction(where={'sex': 'm'})",
            "mean_prediction() == 1.2 * mean_label()",
        ]
    )
    shares = np.array([FEMALE - MALE, np.full(ROWS, 1 / ROWS)])
    expected = optimize.minimize(
        lambda b: np.mean(np.exp(X @ b) - Y * (X @ b)),
        np.zeros(6),
        jac=lambda b: (np.exp(X @ b) - Y) @ X / ROWS,
        method="SLSQP",
        constraints={"type": "eq", "fun": lambda b: shares @ np.exp(X @ b) - [0, 1.2 * Y.mean()]},
        tol=1e-14,
    )
    assert_allclose(result.estimates, expected.x, atol=1e-6)
    assert_allclose(shares @ result.predict(FRAME), [0, 1.2 * Y.mean()], atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"covariance": "robust"}, {"family": "negative_binomial"}])
def test_an_active_bound_gives_the_fit_and_the_errors_without_that_column(options, tmp_path):
    fit("increasing('age')", **options).save(tmp_path / "glm.karush")
    result = ks.load(tmp_path / "glm.karush")
    reduced = glm.fit(FRAME[["band", "noise"]], Y, **{"family": "poisson"} | options)
    assert_allclose(result.coefficients, [0, *reduced.coefficients], rtol=1e-5)
    assert_allclose(result.standard_errors, [0, *reduced.standard_errors], rtol=1e-5)
    assert result.aic == pytest.approx(reduced.aic)
    assert "Active: \"increasing('age')\"" in result.summary()


def test_a_trend_is_that_of_the_mean_under_a_falling_link():
    result = glm.fit(FRAME, Y + 1, "gamma", link="inverse", subject_to="increasing('band')")
    prices = result.predict(pd.DataFrame({"age": 10.0, "band": BANDS, "noise": 0.0}))
    assert (np.diff(prices) > -1e-12).all()
    assert prices[-1] > prices[0]


def test_a_mean_far_from_the_start_is_reached_within_bounds():
    bounds = ["coefficient('intercept') <= 6", *(f"coefficient({name!r}) == 0" for name in ("age", "noise"))]
    result = fit([*bounds, "decreasing('band')", "mean_prediction() >= 200"])
    assert result.predict(FRAME).mean() == pytest.approx(200)


def test_raw_powers_under_a_requirement_fit_as_centred_ones_do():
    year = 2000 + 5 * FRAME.noise.to_numpy()
    raw, centred = (
        glm.fit(np.vander(t, 4)[:, :3], Y, "poisson", subject_to="coefficient('x0') >= 1e-4")
        for t in (year, year - 2000)
    )
    assert raw.coefficients[0] == pytest.approx(1e-4)
    assert raw.deviance == pytest.approx(centred.deviance)


def test_a_trend_over_a_level_with_no_coefficient_is_refused():
    frame = FRAME.assign(band=["99+", *FRAME.band[1:]])
    with pytest.warns(UserWarning, match="count as the reference"), pytest.raises(ks.InputError, match="too rare"):
        glm.fit(frame, Y, "poisson", subject_to="increasing('band')")


def test_requirements_load_no_framework():
    script = (
        "import sys; from karush import glm;"
        "assert glm.fit([1, 2, 3, 4], [0, 5, 1, 9], subject_to=\"decreasing('x0')\").coefficients[0] == 0;"
        "assert not {'torch', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_separation_is_named_under_requirements():
    with pytest.warns(UserWarning, match=r"separated by column 'band\[20\+\]'"):
        glm.fit(FRAME, Y * (BAND < 3), "poisson", subject_to="coefficient('age') >= 0")


@pytest.mark.parametrize(
    "conflict",
    [
        ("increasing('band')", "coefficient('band', '20+') <= -0.1"),
        ("coefficient('band', '<5') >= 1",),
        ("mean_prediction(where={'sex': 'f'}) >= 9", "mean_prediction(where={'sex': 'f'}) <= 8"),
        ("mean_prediction() <= -1",),
    ],
)
def test_infeasible_requirements_are_named(conflict):
    with pytest.raises(ks.InfeasibleError) as raised:
        fit(["coefficient('noise') <= 5", *conflict])
    assert raised.value.constraints == conflict


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coefficient('agee') >= 0", "Did you mean 'age'"),
        ("coefficient('band') >= 0", "Name a level"),
        ("coefficient('age') > 0", "Compare with"),
        ("coefficient('age')", "must be a comparison"),
        ("coefficient('age') >= 1e999", "finite"),
        ("coefficient('age' >= 0", "cannot be read"),
        ("mean_prediction(where={'sex': 'f'}) / mean_prediction() <= 1", "must be linear"),
        ("mean_prediction(where={'sex': 'x'}) <= 1", "value of 'sex'"),
        ("mean_prediction(where={'town': 'x'}) <= 1", "groups="),
        ("abs(coefficient('age')) >= 1", "smaller side"),
        ("print('run') >= 0", "quantity"),
    ],
)
def test_bad_requirements_are_named(text, message):
    with pytest.raises(ks.InputError, match=message):
        fit(text)


@pytest.mark.parametrize(
    "levels",
    [
        ["under 25", "25 to 34", "35 to 64", "65 and over"],
        ["<1 year", "2-4 years", "5-9 years", "10+ years"],
        ["[0,100)", "[100,200)", "[200,500)", "[500,900)"],
        ["1 low", "2 medium", "3 high", "4 top"],
        ["5th", "21st", "22nd", "103rd"],
    ],
)
def test_numbers_in_one_unit_order_the_levels(levels):
    result = glm.fit(FRAME.assign(band=np.take(levels, BAND)), Y, "poisson", subject_to="increasing('band')")
    assert_allclose(result.estimates, fit("increasing('band')").estimates)


@pytest.mark.parametrize(
    "levels",
    [
        ["low", "medium", "high", "top"],
        ["0-500", "500-1k", "1k-2k", "2k+"],
        ["3 months", "6 months", "1 year", "2 years"],
        ["500", "1k", "10k", "2m"],
        ["300 km", "600 km", "900 km", "1,200 km"],
    ],
)
def test_a_trend_needs_a_known_order(levels):
    with pytest.raises(ks.InputError, match="no known order"):
        glm.fit(FRAME.assign(band=np.take(levels, BAND)), Y, "poisson", subject_to="increasing('band')")
    ordered = FRAME.assign(band=pd.Categorical.from_codes(BAND, levels, ordered=True))
    result = glm.fit(ordered, Y, "poisson", subject_to="increasing('band')")
    assert_allclose(result.estimates, fit("increasing('band')").estimates)
