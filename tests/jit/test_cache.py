import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from karush.toolkit.jit import cache

SOURCES = {
    "toy_constants": "SCALE = 2.0\nUNUSED = 1",
    "toy_parts": """
from typing import NamedTuple
from numba.extending import overload, register_jitable
from karush.toolkit.jit.kernels import inner
import toy_constants

class Pair(NamedTuple):
    low: float
    high: float

def shift(x): ...

@overload(shift)
def _shift(x):
    return lambda x: x + 10

@register_jitable
def lift(x, by=100):
    return x + by

@inner
def scale(x):
    return lift(shift(x)) * toy_constants.SCALE
""",
    "toy_kernel": """
from karush.toolkit.jit.kernels import kernel
from toy_parts import Pair, scale

@kernel
def run(pair):
    return scale(pair.low)
""",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the toy kernel from a fresh folder, with one piece of its source replaced: (result, was it cached)."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KARUSH_COMPILE", "always")

    def run(old="", new=""):
        folder = tmp_path / f"install{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        for name, source in SOURCES.items():
            (folder / f"{name}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(folder)
        try:
            module = importlib.import_module("toy_kernel")
            return module.run(module.Pair(1.0, 2.0)), bool(module.run.dispatcher.stats.cache_hits)
        finally:
            for name in SOURCES:
                del sys.modules[name]

    return run


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE = 2.0", "SCALE = 3.0", 333),
        ("x + 10", "x + 20", 242),
        ("by=100", "by=200", 422),
        ("x + by", "x - by", -178),
        (") * toy", ") / toy", 55.5),
        ("low: float\n    high: float", "high: float\n    low: float", 224),
    ],
)
def test_a_change_to_anything_that_a_kernel_reaches_compiles_it_again(install, old, new, expected):
    assert install() == (222, False)
    assert install(old, new) == (expected, False)


def test_another_install_with_unrelated_changes_shares_the_cache(install):
    assert install() == (222, False)
    assert install("UNUSED = 1", "UNUSED = 2") == (222, True)
    assert install("def scale(x):", 'def scale(x):\n    """Text."""\n    # More text.') == (222, True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:999] + bytes(99) + content[1098:],
    ],
)
def test_a_damaged_file_is_replaced(install, damage):
    install()
    (path,) = cache.cache_folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert install() == (222, False)
    assert install() == (222, True)


def test_a_full_disk_or_a_folder_that_cannot_be_made_costs_only_time(install, monkeypatch):
    def fill_disk(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_disk)
        assert install() == (222, False)
    assert not list(cache.cache_folder().iterdir())
    shutil.rmtree(cache.cache_folder())
    cache.cache_folder().write_text("a file in the folder's place")
    assert install() == (222, False)


def test_the_least_recently_used_files_are_deleted(install, monkeypatch):
    install()
    (used,) = cache.cache_folder().iterdir()
    install("2.0", "3.0")
    (stale,) = set(cache.cache_folder().iterdir()) - {used}
    os.utime(used, (1, 1))
    os.utime(stale, (2, 2))
    assert install() == (222, True)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2.5 * used.stat().st_size)
    install("2.0", "4.0")
    assert used.exists()
    assert not stale.exists()


def test_a_second_process_finds_a_vector_kernel_in_the_users_cache(tmp_path):
    script = (
        "import numpy as np\n"
        "from karush.plugins.flows.kernels.conditioner import _transpose as run\n"
        "run(np.zeros((1, 8, 8)), np.zeros((1, 8, 8)))\n"
        "print(len(run.stats.cache_hits))"
    )
    settings = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    settings |= dict.fromkeys(("XDG_CACHE_HOME", "HOME"), str(tmp_path))
    hits = [int(subprocess.check_output([sys.executable, "-c", script], env=settings)) for _ in range(2)]
    np.testing.assert_array_equal(hits, [0, 1])
    assert len(list(tmp_path.rglob("*.kernel"))) == 1
