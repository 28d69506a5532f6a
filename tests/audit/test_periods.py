"""The order of periods, and the alarm."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import karush as ks
from karush import rates
from karush.plugins.rates.audit import alarm
from karush.plugins.rates.audit.counted_rule import CountedRule
from karush.plugins.rates.compile.convex_form import convex_form, excess_of

PARITY = "demographic_parity('sex', gap_between_groups=0.05)"


def periods_of(names):
    return rates.audit("positive_rate() <= 0.5", np.zeros(len(names)), groups={"t": names}, period="t").periods


def history(gaps, seed=0, rule=PARITY):
    """1,000 rows a period, in two equal groups."""
    shares = 0.5 + np.multiply.outer(gaps, [0.5, -0.5])
    positives = np.random.default_rng(seed).binomial(500, shares)
    period, sex, decision = np.indices((len(gaps), 2, 2)).reshape(3, -1)
    counts = np.stack([500 - positives, positives], -1).ravel()
    return rates.audit(rule, decision, groups={"sex": sex, "t": period + 1}, counts=counts, period="t")


@pytest.mark.parametrize(
    "names",
    [
        ["2", "10", "11"],
        ["week 9", "week 10"],
        ["2023-9", "2023-10", "2024-1"],
        ["2023.9", "2023.10"],
        ["202312", "202401"],
        ["12/2023", "01/2024", "02/2024"],
        ["December 2023", "Jan 2024", "Sept. 2024"],
        ["Nov-23", "Dec-23", "Jan-24"],
        ["Q4 2023", "2024Q1", "2024-Q2"],
        ["2023-W52", "2024-W01"],
        ["January", "February", "March", "April"],
        ["31/12/2023", "02/01/2024", "01/02/2024"],
        ["12/31/2023", "01/02/2024", "02/01/2024"],
        ["01.11.2023", "01.12.2023", "01.01.2024"],
        ["5 Dec 2023", "3 April 2024"],
    ],
    ids=lambda names: names[0],
)
def test_periods_sort_by_time(names):
    assert periods_of(names[::-1]) == tuple(names)


def test_a_frames_own_times_and_two_spellings_of_one_period():
    months = pd.Series(pd.to_datetime(["2024-02-01", "2023-12-01"]))
    assert periods_of(months) == ("2023-12-01", "2024-02-01")
    assert periods_of(months.dt.to_period("M")) == ("2023-12", "2024-02")
    assert periods_of(months.dt.to_period("W"))[0].startswith("2023-11-27")
    assert periods_of(["2024-01", "Jan 2024", "2024-02"]) == ("2024-01", "2024-02")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["01/02/2024", "02/01/2024"], "two ways"),
        (["Nov", "Dec", "Jan"], "before or after"),
        (["Jan-05", "Jan-12", "Feb-02"], "a day or with a year"),
        ([122023, 12024], "a month and a year"),
        (["before", "after"], "Cannot put periods"),
        (["2024-01", "2024-Q2"], "Cannot put periods"),
        (["2024-01-31", "2024-02-28", "2024-03-31", "2024-02-31"], "'2024-02-31' is not a date"),
        (["2024-01", None], "no period"),
    ],
)
def test_an_order_in_doubt_is_refused(names, message):
    with pytest.raises(ks.InputError, match=message):
        periods_of(names)


def test_each_periods_rates():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(0, [2, 2, 3], (900, 3)), columns=["decided", "sex", "t"])
    result = rates.audit(PARITY, frame["decided"], groups=frame, period="t")
    expected = frame.pivot_table("decided", "sex", "t").to_numpy()
    np.testing.assert_allclose(list(result.rules[str(rates.parse(PARITY))].rates_by_period.values()), expected)
    np.testing.assert_allclose(result.findings[0].by_period[:, 0], np.ptp(expected, axis=0))


def test_a_late_change_is_named_although_the_pooled_rows_hold():
    result = history([0.02] * 300 + [0.2] * 4)
    (found,) = result.alarms
    assert (result.status, result.findings[0].high < 0.05) == ("violated", True)
    assert 301 <= int(found.period) <= 303
    assert abs(int(found.since) - 301) <= 1


def test_later_periods_do_not_move_an_alarm():
    gaps = [0.02] * 10 + [0.15] * 6 + [0.0] * 20
    (found,) = history(gaps).alarms
    assert history(gaps[: int(found.period)]).alarms == (found,)
    assert history(gaps[: int(found.period) - 1]).alarms == ()


def test_false_alarms_are_rare_and_changes_are_caught():
    """benchmarks/quality/alarms.py has 500 histories of each kind."""
    assert sum(history([0.05] * 36, seed).status == "violated" for seed in range(20)) <= 1
    caught = [history([0.02] * 32 + [0.15] * 4, seed).alarms for seed in range(20)]
    assert sum(bool(found) and int(found[0].period) > 32 for found in caught) >= 17


@pytest.mark.parametrize(
    ("rule", "shares"),
    [
        ("positive_rate(where={'g': 0}) <= 0.1", (0.1, 0.5)),
        ("positive_rate(where={'g': 0}) - positive_rate(where={'g': 1}) <= 0.1", (0.6, 0.5)),
        ("positive_rate(where={'g': 0}) - positive_rate(where={'g': 1}) <= 0.1", (0.12, 0.02)),
        ("positive_rate(where={'g': 0}) / positive_rate(where={'g': 1}) >= 0.5", (0.4, 0.8)),
    ],
)
def test_e_values_have_a_mean_of_at_most_one_on_the_boundary(rule, shares):
    """By enumeration. Each outcome of groups of 20 and 30 rows is a period, and all get the same forecast."""
    positives = np.array(list(itertools.product(range(21), range(31))))
    period, group, decision = np.indices((len(positives), 2, 2)).reshape(3, -1)
    counts = np.stack([[20, 30] - positives, positives], -1).ravel()
    chances = stats.binom.pmf(positives, [20, 30], shares).prod(1)
    table = rates.audit(rule, decision, groups={"g": group, "t": period}, counts=counts, period="t").table
    counted = CountedRule(rule, rates.parse(rule), table, np.array([0, 1]))
    (((case,),),) = (convex_form(excess_of(each)) for each in counted.compiled.comparisons.values())
    bettor = alarm._Bettor(counted)
    for forecasts in ((0.0, 0.0), (0.9, 0.1), shares):
        for series, forecast in zip(bettor._series.values(), forecasts, strict=False):
            series.forecast[:] = forecast
        means = np.exp(bettor.log_e_values(case)) @ chances
        assert means.max() <= 1 + 1e-9
    # With the true rates as the forecast, the smallest bet wastes next to nothing.
    assert means[-1] > 0.99


def test_the_weights_of_all_periods_sum_to_one():
    assert 0.9999 < alarm.period_weights(10**6).sum() < 1
