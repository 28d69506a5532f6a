"""Any file gives `load` a model or an `InputError`, quickly and in bounded memory.

Real model files are mutated, and mostly given a valid checksum again, as anyone who forges a file could. The default
run is short and seeded. For a long one, set KARUSH_FUZZ_SECONDS, and KARUSH_FUZZ_SEED for other inputs.
"""

import contextlib
import copy
import inspect
import itertools
import json
import os
import random
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save

import karush as ks
from karush.core import registry, storage

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory reads /proc")

RELEASED = sorted((Path(__file__).parents[1] / "files" / "version-1").glob("*.karush"))
SECONDS = float(os.environ.get("KARUSH_FUZZ_SECONDS", "0"))
SEED = int(os.environ.get("KARUSH_FUZZ_SEED", "0"))
SHORT_RUN_CASES = 600
MAX_CPU_SECONDS = 3
MAX_EXTRA_BYTES = 2**29

SIZES = [-1, 0, 1, 2, 255, 3000, 10**4, 10**6, 10**8, 2**31, 2**63, 10**30]
FLOATS = [0.5, -1e308, 1e308, 5e-324, {"float": "nan"}, {"float": "inf"}]
TEXTS = ["", "\0", "a\nb", "x" * 100_000, "(" * 5000, "9" * 5000, "error()" + " + error()" * 2000, "{0:>999999999}"]
SHAPES = [None, True, [], [[]], {"tuple": []}, {"dict": []}, {}, {"array": "0"}, [1] * 20_000, [3000] * 200]
COMPONENTS = [(spec.kind, spec.name) for spec in ks.read_registry("karush") if spec.kind != "backend"]


class OutOfTime(BaseException):
    """Not an Exception, so that `load` cannot turn it into an InputError."""


class ModelFile:
    def __init__(self, path):
        self.name = path.name
        with safe_open(path, "np") as file:
            self.metadata = file.metadata()
            self.arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        self.description = json.loads(self.metadata["karush"])

    def to_bytes(self):
        # safetensors cannot write a header of any length, and a text that is cut short is a fair input too.
        text = json.dumps(self.description)[: storage.MAX_JSON_BYTES + 1]
        return save(self.arrays, self.metadata | {"karush": text, "sha256": storage.checksum(text, self.arrays)})


def places(value, path=""):
    """Each container, key and readable path in a description. Of a long list, only the first entries."""
    entries = value.items() if isinstance(value, dict) else enumerate(value[:24]) if isinstance(value, list) else ()
    for key, item in entries:
        is_named_pair = isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
        inner = f"{path}/{item[0]:.30}" if is_named_pair else path
        yield value, key, inner
        yield from places(item, inner)


def mutate_value(file, chance):
    everywhere = list(places(file.description))
    integers = [place for place in everywhere if type(place[0][place[1]]) is int]
    if integers and chance.random() < 0.4:
        container, key, path = chance.choice(integers)
        new = chance.choice(SIZES)
    else:
        container, key, path = chance.choice(everywhere)
        other_container, other_key, _ = chance.choice(everywhere)
        new = chance.choice([other_container[other_key], *map(chance.choice, (SIZES, FLOATS, TEXTS, SHAPES))])
    container[key] = copy.deepcopy(new)
    return f"{path} = {new!r:.60}"


def mutate_list(file, chance):
    lists = [(items[key], path) for items, key, path in places(file.description) if isinstance(items[key], list)]
    items, path = chance.choice([*lists, ([], "nothing")])
    if items and chance.random() < 0.5:
        del items[chance.randrange(len(items))]
        return f"{path} loses an entry"
    times = chance.choice([2, 50, 2000])
    items *= times if len(json.dumps(items)) * times < 10**6 else 2
    return f"{path} is repeated up to {times} times"


def oversized_components():
    """Each built-in component, with each of its arguments in turn set to a large size."""
    for kind, name in COMPONENTS:
        arguments = list(inspect.signature(registry.find(kind, name).load()).parameters)
        for argument, size in itertools.product(arguments, [1000, 10**5, 10**9, [10**5], [1000] * 100]):
            options = ({"features": 3} if "features" in arguments else {}) | {argument: size}
            yield {"component": [kind, name, {"dict": [*options.items()]}]}


def mutate_component(file, chance):
    container, key, path = chance.choice(list(places(file.description)))
    container[key] = {"component": [*chance.choice(COMPONENTS), {"dict": []}]}
    return f"{path} = {container[key]}"


def mutate_array(file, chance):
    name = chance.choice(sorted(file.arrays))
    array = file.arrays[name]
    choices = [
        array.astype(chance.choice(["bool", "uint8", "int64", "float16"])),
        np.full(array.shape, chance.choice([np.nan, np.inf, -1.0, 0.0, 1e9, 1e300])),
        np.full(array.shape, chance.choice([-1, 10**8, 2**62])),
        array.ravel()[::-1],
        array.ravel()[:1],
        array[None],
        np.zeros(()),
        np.zeros(20_000, "uint8"),
        np.zeros(chance.choice([(0,), (0, 10**9), (10**9, 0)])),
    ]
    file.arrays[name] = np.array(chance.choice(choices), order="C")
    return f"array {name} = {file.arrays[name].dtype} {file.arrays[name].shape} {file.arrays[name].ravel()[:1]}"


def mutate_bytes(data, chance):
    position = chance.randrange(min(len(data), chance.choice([16, 10**9])))
    noise = chance.randbytes(chance.choice([1, 8]))
    return chance.choice([data[:position], data[:position] + noise + data[position + len(noise) :]])


def make_case(files, chance):
    """The bytes of a file, and what was done to it."""
    file = copy.deepcopy(chance.choice(files))
    if chance.random() < 0.05:
        return mutate_bytes(file.to_bytes(), chance), f"{file.name}: damaged bytes"
    mutations = chance.choices([mutate_value, mutate_list, mutate_component, mutate_array], [6, 1, 1, 2], k=3)
    changes = [mutate(file, chance) for mutate in mutations[: chance.choice([1, 1, 1, 2, 3])]]
    return file.to_bytes(), f"{file.name}: {'; '.join(changes)}"


@contextlib.contextmanager
def limits():
    import resource

    def stop(*_):
        raise OutOfTime

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGPROF, stop)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_EXTRA_BYTES, before[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)
        signal.signal(signal.SIGPROF, handler)


def outcome(path):
    """Either "loaded" or "refused", or else what went wrong."""
    try:
        with limits(), warnings.catch_warnings(action="ignore"):
            ks.load(path, backend="torch")
    except OutOfTime:
        return "too slow"
    except ks.InputError as error:
        # Without the cap, this allocation might have succeeded.
        if isinstance(error.__cause__, MemoryError) or "can't allocate memory" in str(error):
            return "too much memory"
        return "refused" if "\n" not in str(error) and len(str(error)) < 2000 else "an unreadable message"
    except Exception as error:
        return repr(error)
    return "loaded"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each released file, and the same model in the present format."""
    folder = tmp_path_factory.mktemp("present")
    for path in RELEASED:
        ks.load(path, backend="torch").save(folder / f"present-{path.name}")
    # Imports must not count against the limits.
    for kind, name in COMPONENTS:
        registry.find(kind, name).load()
    return [ModelFile(path) for path in [*RELEASED, *sorted(folder.iterdir())]]


@pytest.mark.filterwarnings("ignore:.* encountered in cast")
def test_every_file_gives_a_model_or_an_input_error(files, tmp_path):
    path = tmp_path / "mutated.karush"
    deadline = time.monotonic() + SECONDS
    counts = {"loaded": 0, "refused": 0}
    failures = []
    for case in itertools.count() if SECONDS else range(SHORT_RUN_CASES):
        data, changes = make_case(files, random.Random(f"{SEED}/{case}"))
        path.write_bytes(data)
        result = outcome(path)
        if result in counts:
            counts[result] += 1
        else:
            failures.append(f"case {case}, {result}. {changes}")
        if SECONDS and time.monotonic() > deadline:
            break
    print(counts)
    assert not failures, "\n".join(failures)
    # Mutations that were all refused at the door would test nothing behind it.
    assert min(counts.values()) > sum(counts.values()) / 20


def test_no_constructor_allocates_by_a_size_that_it_has_not_checked(files, tmp_path):
    path = tmp_path / "oversized.karush"
    file = min(files, key=lambda each: sum(array.size for array in each.arrays.values()))
    failures = []
    for component in oversized_components():
        # Many at once, since each may stay within a limit of its own.
        file.description["model"] = [component] * 100
        path.write_bytes(file.to_bytes())
        result = outcome(path)
        if result != "refused":
            failures.append(f"{result}: {component['component']!r:.120}")
    assert not failures, "\n".join(failures)
