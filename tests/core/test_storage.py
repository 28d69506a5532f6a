import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

import karush as ks
from karush.core import registry, storage


class Box(ks.Saveable):
    def __init__(self, content):
        self.content = content

    def to_record(self):
        return {"content": self.content}

    @classmethod
    def from_record(cls, record, architecture=None):
        return cls(record["content"])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_in_process", {})
    ks.register(ks.Spec("model", "box", Box))
    return tmp_path / "box.karush"


def rewrite(path, model=None, **changes):
    """Change a file as another program could, with a checksum that matches."""
    with safe_open(path, "np") as file:
        metadata = file.metadata() | changes
    if model is not None:
        metadata["karush"] = json.dumps({"model": model})
    save_file({}, path, metadata | {"sha256": storage.checksum(metadata["karush"], {})})


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
trees = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(leaves, inner), max_leaves=8
)


@given(content=trees)
def test_plain_values_come_back_as_they_were(path, content):
    Box(content).save(path)
    assert repr(ks.load(path).content) == repr(content)


def test_arrays_and_components_come_back(path):
    strided = np.arange(12.0).reshape(3, 4).T[::2]
    Box([strided, np.array(True), np.zeros((0, 2), "int32"), ks.MLP((3, 2), activation="tanh")]).save(path)
    array, flag, empty, model = ks.load(path).content
    np.testing.assert_array_equal(array, strided, strict=True)
    assert (flag.shape, flag.dtype, empty.shape) == ((), bool, (0, 2))
    assert (model.hidden, model.activation) == ((3, 2), "tanh")


def test_no_cut_and_no_changed_byte_gives_another_model(path):
    Box([np.arange(3.0), 0.25]).save(path)
    whole = path.read_bytes()
    for position in range(0, len(whole), 3):
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(ks.InputError, match=r"^Cannot load .*box\.karush: [^\n]*$"):
                ks.load(path)


def test_a_version_1_record_is_upgraded_once_and_a_present_one_is_not(path, monkeypatch):
    def upgrade_record(cls, record, version):
        return {"content": (version, record["old_name"])}

    monkeypatch.setattr(Box, "upgrade_record", classmethod(upgrade_record))
    Box(None).save(path)
    inner = {"saveable": ["model", "local:box", {"dict": [["old_name", 7]]}]}
    rewrite(path, {"saveable": ["model", "local:box", {"dict": [["old_name", inner]]}]}, format_version="1")
    for _ in range(2):
        box = ks.load(path)
        assert (box.content[0], box.content[1].content) == (1, (1, 7))
        box.save(path)


def test_a_newer_version_is_refused(path):
    Box(1).save(path)
    rewrite(path, format_version="3")
    with pytest.raises(ks.InputError, match=r"format version 3.*Upgrade"):
        ks.load(path)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"component": ["model", "os:getcwd", {"dict": []}]}, "Unknown model 'os:getcwd'"),
        ({"saveable": ["model", "their-plugin:box", None]}, "their-plugin"),
        ({"component": ["backend", "torch", {"dict": []}]}, "stands for nothing"),
        ({"saveable": ["solver", "gradient", None]}, "which has none"),
        ({"saveable": ["model", "box", None, 3]}, "format version 3"),
        ({"array": "0"}, "stands for nothing"),
        ([1, 2], "not a model"),
        (json.loads("[" * 100 + "]" * 100), "nested more than 64"),
    ],
)
def test_a_file_can_name_only_registered_components_within_limits(path, model, cause):
    Box(1).save(path)
    rewrite(path, model)
    with pytest.raises(ks.InputError, match=cause):
        ks.load(path)


def test_what_could_not_be_loaded_is_not_saved(path):
    with pytest.raises(ks.InputError, match="nested more than 64"):
        Box(json.loads("[" * 100 + "]" * 100)).save(path)
    with pytest.raises(ks.InputError, match="set is not one"):
        Box({1}).save(path)
    assert not path.exists()


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch, failure):
    def fail(_):
        raise failure

    Box("old").save(path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        Box("new").save(path)
    assert list(path.parent.iterdir()) == [path]
    assert ks.load(path).content == "old"


def test_a_private_file_stays_private(path):
    path.touch(0o600)
    Box(1).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden": (10**9,)}, "above the limit"),
        ({"layers": 10**9}, "at most 256"),
        ({"hidden": (2000, 2000)}, "more parameters"),
    ],
)
def test_a_small_file_cannot_ask_for_a_huge_model(path, monkeypatch, change, cause):
    flow = ks.flows.SplineFlow(2, layers=1, hidden=(4,))
    record = flow.to_record()
    monkeypatch.setattr(type(flow), "to_record", lambda _: {**record, "options": record["options"] | change})
    flow.save(path)
    with pytest.raises(ks.InputError, match=cause):
        ks.load(path)
