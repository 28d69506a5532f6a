"""When a kernel is interpreted and when it is compiled."""

import gc
import threading

import numba
import numpy as np
import pytest

import karush as ks
from karush.toolkit.jit import tiers
from karush.toolkit.jit import vector_rows as simd
from karush.toolkit.jit.kernels import inlined, kernel, run_on_all_cores, with_formula


@pytest.fixture
def automatic(monkeypatch, tmp_path):
    """The default choice, with an empty cache."""
    monkeypatch.delenv("KARUSH_COMPILE")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tiers._NodeCalls, "avoids_numba", False)


def count_up(first, last, counts, turns):
    for _ in range(turns):
        for i in range(first, last):
            counts[i] += 1


def test_a_small_call_is_interpreted_until_nodes_use_it_in_a_loop_and_then_the_cache_serves(automatic):
    run = kernel(count_up)
    counts = np.zeros(2)
    compiled = []
    for _ in range(12):
        tiers.note_node_call(quick_start=False)
        for _ in range(20):
            run(0, 2, counts, 1)
        compiled.append(run.is_compiled)
    assert compiled == [False] * 9 + [True] * 3
    assert counts.tolist() == [240, 240]

    in_the_next_process = kernel(count_up)
    in_the_next_process(0, 2, counts, 1)
    assert in_the_next_process.dispatcher.stats.cache_hits


@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_call_is_undone_and_made_again_in_machine_code(automatic, monkeypatch, threads):
    monkeypatch.setenv("NUMBA_NUM_THREADS", str(threads))
    threads_before = threading.enumerate()
    run = kernel(count_up)
    counts = np.zeros(30)
    run_on_all_cores(run, 30, 10**7, counts, 10**7)
    assert run.is_compiled
    assert (counts == 10**7).all()
    assert threading.enumerate() == threads_before
    assert gc.isenabled()


def test_a_division_by_zero_gives_infinity_as_it_does_compiled(automatic):
    @kernel
    def mean(x, calls):
        calls[0] += 1
        return len(calls) / len(x)

    calls = np.zeros(1)
    assert mean(np.zeros(0), calls) == np.inf
    assert calls[0] == 1


@inlined
@with_formula(lambda: 1)
def which_way():
    return 2


def test_a_formula_serves_only_until_the_kernel_is_compiled(automatic):
    run = kernel(lambda: which_way())
    assert run() == 1
    assert run.dispatcher() == 2


def test_only_a_long_compilation_is_announced_and_a_cached_one_is_not(automatic, monkeypatch, caplog):
    monkeypatch.setenv("KARUSH_COMPILE", "always")
    kernel(count_up)(0, 1, np.zeros(1), 1)
    monkeypatch.setattr(tiers, "_LONG_COMPILE_SECONDS", 0)
    kernel(count_up)(0, 1, np.zeros(1), 1)
    assert not caplog.records
    kernel(count_up)(0, 1, np.zeros(1, int), 1)
    assert [(each.levelname, "is compiling" in each.message) for each in caplog.records] == [("WARNING", True)]


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("KARUSH_COMPILE", "no")
    with pytest.raises(ks.InputError, match="KARUSH_COMPILE"):
        kernel(count_up)(0, 1, np.zeros(1), 1)


def use_every_instruction(x, stop, result):
    a = simd.load(x, 0, stop)
    b = simd.load(x, 4, stop)
    simd.store(result, 0, 3, simd.greater(a, simd.absolute(b)))
    simd.store(result, 4, 8, simd.totals(a, b, simd.zeros(), simd.multiply_add(2.0, a, b)))
    simd.store(result, 8, 22, simd.load_wide(x, 1, stop))
    return simd.total(a), simd.greatest(b)


@pytest.mark.parametrize("stop", [0, 2, 7, 20])
def test_vector_instructions_do_what_their_python_does(stop):
    x = np.random.default_rng(stop).normal(size=20)
    expected, found = np.full((2, 24), 9.0)
    sums = kernel(use_every_instruction).dispatcher(x, stop, found)
    np.testing.assert_allclose(sums, use_every_instruction(x, stop, expected))
    np.testing.assert_allclose(found, expected)
