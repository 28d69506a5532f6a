"""The examples learn what they say they do."""

import runpy
from pathlib import Path

import numpy as np


def main_of(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))["main"]


def test_the_bilevel_problem_reaches_its_answer(backend):
    np.testing.assert_allclose(main_of("bilevel")(), 10 / 5**0.5, rtol=1e-6)


def test_training_through_the_decision_beats_predicting_first(backend):
    *baselines, focused = main_of("newsvendor")(steps=150).values()
    assert focused < 0.97 * min(baselines)


def test_sudoku_is_learnt(backend):
    before, after = main_of("sudoku")()
    assert before < 0.05 < 0.9 < after


def test_spo_plus_finds_shorter_paths_than_least_squares(backend):
    regrets = main_of("shortest_path")()
    assert regrets["SPO+"] < 0.8 * regrets["least squares"]


def test_a_portfolio_trained_on_its_utility_beats_one_that_trusts_its_forecasts(backend):
    before, after = main_of("portfolio")(steps=30)
    assert after > before + 0.02


def test_the_cost_of_an_mpc_is_recovered_from_its_controls(backend):
    np.testing.assert_allclose(main_of("mpc")(), [3.0, 0.5], rtol=1e-3)
