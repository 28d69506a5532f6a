"""Any text gives the rule parser a result or an `InputError`, and so does counting that rule on some rows.

A short seeded run is the default. For a long one under a cap on memory, set KARUSH_FUZZ_SECONDS.
"""

import itertools
import os
import random
import resource
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import karush as ks
from karush import rates
from karush.plugins.rates.compile.rows import read_rows
from karush.plugins.rates.evaluate.verdict import judge
from karush.plugins.rates.language.parser import FUNCTIONS

SECONDS = float(os.environ.get("KARUSH_FUZZ_SECONDS", 0))
SHORT_RUN_CASES = 2000
SPARE_MEMORY_BYTES = 2 * 2**30

NUMBERS = ["0", "1", "0.5", "0.05", "2", "-1", "1e-320", "1e308", "1e999", "9" * 400, "0x10", "1_0", "1j", "True"]
VALUES = ["'g'", "'old'", "'age'", "'a'", "''", "None", "[]", "['g', 'old']", "[True]", "{}", "{1: 2}", "b'g'", "..."]
FILTERS = ["{'g': 'a'}", "{'g': ['a', None]}", "{'g': [[1]]}", "'age >= 62'", "'1 < age != 3'", "'g > 1'", "'<1<'"]
OPTIONS = {
    "by": ["'g'", "('g', 'old')"],
    "where": [*FILTERS, "['age < 40', {'old': 1}]"],
    "weight": ["'age'"],
    "label": ["0", "1"],
    "per_class": ["True"],
    "on": ["'web'"],
}
CALLS = ["error(", "recall(", "precision(", "balanced_accuracy(", "f_score(2, ", "cost(1, 'age', ", "wins('old', "]
TOKENS = [*"()[]{},:=<>+-*/'\"\\#\n\0 .", "\ud800", "é", "**", "lambda:", " if ", " for ", "f'{", "(" * 300, "- " * 300]
CLASSES = np.array([0, 1])
ROWS = np.arange(24)
DATA = rates.Dataset(ROWS, ROWS % 2, {"g": ["a", "b", None] * 8, "old": ROWS // 6 % 2, "age": 20.0 + 3 * ROWS})


def make_call(draw):
    if draw.random() < 0.85:
        names = draw.sample(list(OPTIONS), draw.choice([0, 0, 1, 1, 2]))
        options = (f"{name}={draw.choice(OPTIONS[name] if draw.random() < 0.9 else VALUES)}" for name in names)
        return f"{draw.choice(CALLS)}{', '.join(options)})"
    arguments = [draw.choice([*VALUES, *NUMBERS, "recall(by='g')"]) for _ in range(draw.randrange(3))]
    arguments += draw.choice([[], [f"{draw.choice(['ratio', 'gap_to_overall', 'beta', 'fp'])}={draw.choice(NUMBERS)}"]])
    return f"{draw.choice(sorted(FUNCTIONS))}({', '.join(arguments)})"


def make_expression(draw, depth=0):
    if depth > 3 or draw.random() < 0.5:
        return make_call(draw) if draw.random() < 0.8 else draw.choice(NUMBERS)
    shape = draw.choice(["{} + {}", "{} - {}", "{} / {}", "({}) * {}", "maximum({}, {})", "minimum({}, {})", "abs({})"])
    return shape.format(make_expression(draw, depth + 1), make_expression(draw, depth + 1))


def make_rule(draw):
    text = make_expression(draw) + draw.choice(["", " <= 0.5", " >= 0.5", f" <= {make_expression(draw, 3)}"])
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        start = draw.randrange(len(text) + 1)
        text = text[:start] + draw.choice(TOKENS) + text[start + draw.choice([0, 1, 5]) :]
    return text


def read_and_count(text):
    parsed = rates.parse(text)
    assert str(rates.parse(str(parsed))) == str(parsed)
    is_constraint = isinstance(parsed, rates.Constraint)
    problem = rates.RateProblem("error()", [parsed]) if is_constraint else rates.RateProblem(parsed)
    compiled = problem.compile(problem.read(partial(read_rows, CLASSES), DATA, {"web": DATA}), CLASSES)
    table = compiled.cells.table(np.arange(len(compiled.rows)) % 3 == 0)
    with np.errstate(all="ignore"):
        str(judge(compiled, np.array([table, table]), np.zeros(len(compiled.criteria)), problem.goal, 1))


@pytest.fixture
def memory_cap():
    before = resource.getrlimit(resource.RLIMIT_AS)
    if SECONDS and sys.platform == "linux":
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_MEMORY_BYTES, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


def test_any_rule_gives_a_result_or_an_input_error(memory_cap):
    deadline = time.monotonic() + SECONDS
    counted = 0
    for seed in itertools.count():
        if seed >= SHORT_RUN_CASES and time.monotonic() > deadline:
            break
        text = make_rule(random.Random(seed))
        try:
            read_and_count(text)
            counted += 1
        except ks.InputError:
            pass
        except Exception as error:
            pytest.fail(f"The rule {text!r}, from the seed {seed}, raised {error!r}.")
    assert counted > seed / 10
