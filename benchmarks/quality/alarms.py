"""The audit's alarm on simulated histories: how often it is false, and how soon it notices a change."""

from functools import partial

import numpy as np

from benchmarks.harness import Row
from karush import rates

HISTORIES = 500
PERIODS = 36
ROWS_PER_PERIOD = 1000
FALSE_ALARM_RATE = 0.05
PARITY = "demographic_parity('group', gap_between_groups=0.05)"
TO_OVERALL = "demographic_parity('group', gap_to_overall=0.1)"
GAP_BEFORE = 0.02
GAP_AFTER = 0.15
PERIODS_ALLOWED = 4
SHARE_CAUGHT = 0.9
CHANGES = ((0.5, 32), (0.5, 0), (0.5, 120), (0.15, 32))
"""The rate midway between the groups, and the good periods before the change. A rate of 0.5 is the noisiest."""


def parity_history(rule, middle, gaps, random):
    """Each row is in either group with the same probability."""
    shares = middle + np.multiply.outer(gaps, [0.5, -0.5])
    probabilities = np.stack([1 - shares, shares], -1).reshape(len(gaps), 4) / 2
    period, group, decision = np.indices((len(gaps), 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS_PER_PERIOD, probabilities).ravel()
    return rates.audit(rule, decision, groups={"group": group, "t": period}, counts=counts, period="t")


def f1_history(random):
    """The population's F1 is 0.75."""
    period, y, decision = np.indices((PERIODS, 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS_PER_PERIOD, [0.5, 0.1, 0.1, 0.3], PERIODS).ravel()
    return rates.audit("f1() >= 0.75", decision, y, groups={"t": period}, counts=counts, period="t")


def weighted_history(random):
    """A tenth of the rows weigh 9 and have a rate of 0.5, and the others one of 0.1. The population's is 0.3."""
    period, is_heavy, decision = np.indices((PERIODS, 2, 2)).reshape(3, -1)
    counts = random.multinomial(ROWS_PER_PERIOD, [0.81, 0.09, 0.05, 0.05], PERIODS).ravel()
    columns = {"groups": {"t": period}, "weights": np.where(is_heavy, 9, 1), "counts": counts}
    return rates.audit("positive_rate() <= 0.3", decision, period="t", **columns)


def false_alarms(random):
    on_the_limit = {
        "a gap between two groups": partial(parity_history, PARITY, 0.5, [0.05] * PERIODS),
        "a gap to the overall rate": partial(parity_history, TO_OVERALL, 0.3, [0.2] * PERIODS),
        "F1": f1_history,
        "a rate whose weights are tied to the decisions": weighted_history,
    }
    for name, draw in on_the_limit.items():
        share = np.mean([draw(random).status == "violated" for _ in range(HISTORIES)])
        case = f"False alarms in {PERIODS} periods on the limit of {name}"
        yield Row(case, f"{share:.1%}", goal=f"at most {FALSE_ALARM_RATE:.0%}", misses=bool(share > FALSE_ALARM_RATE))


def delays(random):
    for middle, good_periods in CHANGES:
        gaps = [GAP_BEFORE] * good_periods + [GAP_AFTER] * PERIODS_ALLOWED
        histories = (parity_history(PARITY, middle, gaps, random) for _ in range(HISTORIES))
        caught = sum(int(each.alarms[0].period) >= good_periods for each in histories if each.alarms) / HISTORIES
        yield Row(
            f"Caught within {PERIODS_ALLOWED} periods, after {good_periods} good ones, with rates near {middle}",
            f"{caught:.1%}",
            goal=f"at least {SHARE_CAUGHT:.0%}",
            misses=caught < SHARE_CAUGHT,
            tuned=(middle, good_periods) == CHANGES[0],
        )


def simulated_histories(run):
    random = np.random.default_rng(0)
    yield from false_alarms(random)
    yield from delays(random)
