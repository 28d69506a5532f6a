import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from karush.toolkit.jit.threads import map_blocks, single_threaded_blas


def blas_threads():
    return [library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"]


@pytest.mark.parametrize("count", [0, 1, 2, 200])
def test_results_come_in_order(count):
    assert list(map_blocks(np.square, range(count), threads=3)) == [at**2 for at in range(count)]


def test_overlapping_threads_leave_blas_as_it_was():
    second_is_in = threading.Event()
    first_is_out = threading.Event()

    def second():
        with single_threaded_blas():
            second_is_in.set()
            first_is_out.wait(10)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        before = blas_threads()
        with single_threaded_blas():
            assert 1 in blas_threads()
            waiting = pool.submit(second)
            assert second_is_in.wait(10)
        first_is_out.set()
        waiting.result()
        assert blas_threads() == before
