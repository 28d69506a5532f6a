"""Keeps compiled kernels on disk, so that only the first process pays for compiling.

Each kernel and signature is one file, named by its `fingerprint`. The files lie in the user's cache folder, or under
`NUMBA_CACHE_DIR` if that is set, so a read-only install has a cache too and several installs can share one. Whatever
goes wrong with the cache, the kernel is compiled instead.
"""

import gc
import hashlib
import logging
import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.core import caching, compiler, serialize

from karush.toolkit.jit.fingerprint import fingerprint
from karush.toolkit.jit.kernels import Function

__all__ = ["MAX_CACHE_BYTES", "cache_folder", "compile_with_cache", "is_cached"]

MAX_CACHE_BYTES = 256 * 2**20
"""Room for the kernels of many releases. Beyond it, the files that were used longest ago are deleted."""
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger(__name__)


def compile_with_cache(function: Function, options: Mapping[str, object], announce: bool = False) -> Function:
    """`numba.njit(function, nogil=True, **options)`, with its machine code kept in `cache_folder()`.

    With `announce`, it logs a warning as it begins to compile, which by default goes to standard error.
    """
    dispatcher = numba.njit(function, nogil=True, **options)
    # Numba has no public way to give one function a cache. Should it drop this attribute, only time is lost.
    dispatcher._cache = _KernelCache(dispatcher, announce)
    dispatcher.compile = _without_garbage_collection()(dispatcher.compile)
    return cast("Function", dispatcher)


def is_cached(dispatcher: Any, arguments: Sequence[object]) -> bool:
    """Whether a dispatcher from `compile_with_cache` has machine code on disk for a call with these arguments."""
    try:
        return _path(dispatcher, tuple(map(numba.typeof, arguments)), dispatcher.targetctx.codegen()).exists()
    except Exception as error:
        _log.debug("Could not look for %s in the cache: %r", dispatcher, error)
        return False


def cache_folder() -> Path:
    """Where compiled kernels are kept. It is safe to delete."""
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR) / "karush"
    return platformdirs.user_cache_path("karush", appauthor=False) / "kernels"


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes many objects, and with a framework loaded, the collections that they set off add a fifth."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    """What a Numba dispatcher asks before it compiles a signature, and tells afterwards."""

    def __init__(self, dispatcher: Any, announce: bool) -> None:
        self._dispatcher = dispatcher
        self._announce = announce

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        try:
            payload = _read(_path(self._dispatcher, signature, context.codegen()))
            # This is the form in which Numba caches code, and it is trusted as the code itself is.
            return compiler.CompileResult._rebuild(context, *pickle.loads(payload))  # noqa: S301
        except Exception as error:
            _log.debug("Compiling %s, which the cache could not give: %r", self._dispatcher, error)
        if self._announce:
            module = self._dispatcher.__module__
            _log.warning("Karush is compiling %s. That takes some seconds, once: the result is cached.", module)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            if result.library.has_dynamic_globals:  # It holds addresses in this process.
                return
            path = _path(self._dispatcher, signature, result.codegen)
            _write(path, serialize.dumps(result._reduce()))
            _evict(path.parent)
        except Exception as error:
            _log.debug("Could not cache %s: %r", self._dispatcher, error)


def _path(dispatcher: Any, signature: Any, codegen: Any) -> Path:
    arguments, result = numba.core.sigutils.normalize_signature(signature)
    settings = (repr(numba.config.OPT), numba.config.BOUNDSCHECK, codegen.magic_tuple())
    return cache_folder() / (fingerprint(dispatcher, arguments, result, settings) + _SUFFIX)


def _read(path: Path) -> bytes:
    content = path.read_bytes()
    payload = content[_CHECKSUM_BYTES:]
    if content[:_CHECKSUM_BYTES] != _checksum(path, payload):
        raise OSError(f"{path} is damaged.")
    with suppress(OSError):  # A read-only cache still serves.
        path.touch()
    return payload


def _write(path: Path, payload: bytes) -> None:
    """Write and then rename, so that another process never reads half a file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_name(uuid.uuid4().hex + _SUFFIX)
    try:
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _evict(folder: Path) -> None:
    """Delete the least recently used files, until the rest fit in `MAX_CACHE_BYTES`."""
    stats = {path: path.stat() for path in folder.glob("*" + _SUFFIX)}
    total = 0
    for path in sorted(stats, key=lambda each: stats[each].st_mtime_ns, reverse=True):
        total += stats[path].st_size
        if total > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
