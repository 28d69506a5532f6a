import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import karush as ks
from karush import rates

names = st.text(max_size=6).filter(bool)
values = st.one_of(st.text(max_size=6), st.integers(-5, 5), st.booleans(), st.none(), st.floats(-9, 9))
numbers = st.floats(-100, 100).filter(lambda number: abs(number) > 1e-3)
slices = st.fixed_dictionaries(
    {},
    optional={
        "by": st.one_of(names, st.lists(names, min_size=1, max_size=3)),
        "where": st.dictionaries(names, st.one_of(values, st.lists(values, min_size=1, max_size=3)), max_size=2),
        "on": names,
    },
)
kinds = st.sampled_from(
    [
        rates.error,
        rates.recall,
        rates.precision,
        lambda **options: rates.f_score(0.5, **options),
        lambda **options: rates.fpr(label=0, **options),
        lambda **options: rates.fnr(per_class=True, **options),
        lambda **options: rates.churn("old", **options),
    ]
)
expressions = st.recursive(
    st.builds(lambda kind, options: kind(**options), kinds, slices),
    lambda inner: st.one_of(
        st.builds(lambda a, b: a - b, inner, inner),
        st.builds(lambda a, b: a / b, inner, inner),
        st.builds(lambda a, b, c: c + b * a, inner, numbers, numbers),
        st.builds(rates.maximum, inner, st.one_of(inner, numbers)),
        st.builds(rates.minimum, inner),
        st.builds(abs, inner),
    ),
    max_leaves=5,
)


@given(expressions, st.one_of(expressions, numbers))
def test_text_parses_back(left, right):
    assert rates.parse(str(left)) == left
    for constraint in (left <= right, left >= right):
        assert rates.parse(str(constraint)).parts == constraint.parts


@pytest.mark.parametrize(
    "text",
    [
        "recall(by='sex') >= recall() - 0.05",
        "between(positive_rate(where={'race': ['Black', 'Other']}), 0.2, 0.8)",
        "equalized_odds(by=('sex', 'race'), gap_to_overall=0.05)",
        "demographic_parity(by='sex', ratio=0.8)",
        "positive_rate(where={'sex': 'F'}) / positive_rate() >= 0.8",
        "1 - roc_auc()",
        "cost(where=['age >= 62', {'sex': 'F'}], weight='balance', fp=2, fn='margin')",
        "maximum(fpr(), fnr())",
    ],
)
def test_text_prints_as_written(text):
    assert str(rates.parse(text)) == text


def test_numpy_scalars_work_on_the_left():
    assert np.float64(0.5) * rates.recall() + np.int64(1) == 0.5 * rates.recall() + 1
    assert (np.float32(0.5) <= rates.recall()).parts == (rates.recall() >= 0.5).parts


def test_a_chained_comparison_is_refused():
    with pytest.raises(ks.InputError, match="between"):
        0.2 <= rates.recall() <= 0.8  # noqa: B015


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("recal() >= 0.5", "Did you mean 'recall'"),
        ("recall(bye='sex') >= 0.5", "Did you mean 'by'"),
        ("equal_opportunity('sex', gap=0.05)", "gap_between_groups"),
        ("recall >= 0.5", "brackets"),
        ("recall().__class__", "Only rates"),
        ("__import__('os')", "Unknown rate"),
        ("os.system('true')", "Only rates"),
        ("'a' * 1000000000", "finite number"),
        ("9 ** 9 ** 9", "Only rates"),
        ("recall(**{'by': 'a'})", "Only rates"),
        ("0.2 <= recall() <= 0.8", "between"),
        ("recall() == 0.8", "between"),
        ("recall() > 0.8", "<= or >="),
        ("recall() * fpr()", "only by a number"),
        ("recall() / 0", "by 0"),
        ("recall() >= 1e999", "finite"),
        ("recall( >= 1", "Cannot read"),
        ("", "Cannot read"),
        ("maximum(" * 40 + "fpr()" + ")" * 40, "nested"),
        ("-" * 9000 + "1", "nested"),
        ("fpr() + " * 3000 + "1", "at most 20,000 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ks.InputError, match=message):
        rates.parse(text)


def test_a_long_sum_is_not_deep():
    assert len(rates.parse(" + ".join(f"fpr(label={label})" for label in range(200))).terms) == 200


def test_a_problem_takes_text_and_lists_its_columns():
    problem = rates.RateProblem(
        "error()", ["recall(by=['sex', 'age']) >= 0.5", "churn('old', where={'race': 'B'}) <= 0.1"]
    )
    assert problem.columns == ("sex", "age", "race", "old")
    assert problem.sliced_by == ("sex", "age", "race")
    assert rates.RateProblem(**problem.to_record()) == problem


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"minimize": "error()", "maximize": "recall()"}, "exactly one"),
        ({"minimize": "recall() >= 0.5"}, "objective must be"),
        ({"minimize": "error()", "subject_to": ["fpr() / (recall() - 0.5) <= 1"]}, "could be negative"),
        ({"minimize": rates.error}, "brackets"),
        ({"minimize": "maximum(error(), cross_entropy())"}, "only be added"),
        ({"minimize": "error()", "subject_to": [rates.recall()]}, "compares a rate"),
        ({"minimize": "error()", "subject_to": [rates.recall() == 0.5]}, "between"),
        ({"minimize": "error()", "subject_to": ["roc_auc() >= 0.9"]}, "only be an objective"),
    ],
)
def test_bad_problems_are_refused(arguments, message):
    with pytest.raises(ks.InputError, match=message):
        rates.RateProblem(**arguments)


@pytest.mark.parametrize(
    "text", ["fpr() <= 5", "5 <= recall(by='g')", "between(error(), 0, 5)", "equalized_odds('g', gap_between_groups=5)"]
)
def test_a_percentage_is_refused(text):
    with pytest.raises(ks.InputError, match=r"0\.05|between 0 and 1"):
        rates.RateProblem("error()", [text])
    rates.RateProblem("error()", ["100 * fpr() <= 5", "recall() / fpr() >= 5", "recall() + tnr() >= 1.5"])
