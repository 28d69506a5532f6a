"""Discovery through real entry points, with plugins that are broken in each known way."""

import sys
import textwrap

import pytest

import karush as ks
from karush.core import registry

WORKING = """
import karush as ks

class First(ks.CandidateSelector):
    def select(self, candidates): ...

@ks.hookimpl
def karush_components():
    return [ks.Spec("selector", "{name}", First, api_version={version})]
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip would. All of them use the same entry-point name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_in_process", {})
    names = []

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source))
        (record := tmp_path / f"{name}-1.2.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.2\n")
        (record / "entry_points.txt").write_text(f"[karush]\nplugin = {name}\n")
        names.append(name)
        monkeypatch.syspath_prepend(tmp_path)
        registry._installed.cache_clear()

    yield install
    registry._installed.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


def test_every_built_in_loads_and_is_found_by_its_class():
    for spec in ks.read_registry("karush"):
        assert spec.name in ks.available(spec.kind)
        assert spec.summary
        assert registry.name_of(spec.load()) == (spec.kind, spec.name)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_module", "absent_module"),
        ("raise SystemExit('no licence')", "no licence"),
        ("import karush\n@karush.hookimpl\ndef karush_components(): raise KeyError('boom')", "boom"),
        ("import karush\n@karush.hookimpl\ndef karush_component(): return []", "karush_component'"),
        ("def karush_components(): return []", "@hookimpl"),
    ],
)
def test_a_broken_plugin_harms_no_other_and_reports_its_cause(install, source, cause):
    install("a_broken", source)
    install("b_sound", WORKING.format(name="first", version=1))
    assert type(ks.create("selector", "first")).__module__ == "b_sound"
    for name in ("theirs", "a_broken:theirs"):
        with pytest.raises(ks.KarushError, match=cause) as raised:
            ks.create("selector", name)
        assert cause in repr(raised.value.__cause__)


def test_a_shared_name_needs_its_provider_but_built_ins_keep_theirs(install):
    for provider, name in [("one", "first"), ("two", "first"), ("three", "best")]:
        install(provider, WORKING.format(name=name, version=1))
    assert {"one:first", "two:first", "best", "three:best"} <= set(ks.available("selector"))
    for name, package in [("one:first", "one"), ("two:first", "two"), ("best", "karush"), ("three:best", "three")]:
        assert type(ks.create("selector", name)).__module__.startswith(package)
    with pytest.raises(ks.InputError, match=r"ambiguous.*(one|two):first"):
        ks.create("selector", "first")


def test_another_api_version_is_refused(install):
    install("future", WORKING.format(name="first", version=2))
    assert "first" not in ks.available("selector")
    with pytest.raises(ks.PluginError, match="plugin API 2"):
        ks.create("selector", "first")


def test_a_component_registers_in_process_and_can_be_replaced(install):
    ks.register(ks.Spec("model", "mine", list))
    ks.register(ks.Spec("model", "mine", dict), ks.Spec("model", "late", "absent_module:Model"))
    assert ks.create("model", "mine") == {}
    with pytest.raises(ks.PluginError, match="No module named 'absent_module'"):
        ks.create("model", "late")


@pytest.mark.parametrize(
    ("kind", "name", "options", "meant"),
    [("modle", "mlp", {}, "model"), ("model", "MLP", {}, "mlp"), ("model", "mlp", {"hiden": ()}, "hidden")],
)
def test_a_misspelling_gets_the_nearest_name(kind, name, options, meant):
    with pytest.raises(ks.InputError, match=f"Did you mean '{meant}'"):
        ks.create(kind, name, **options)


def test_an_import_path_is_not_a_name():
    with pytest.raises(ks.InputError, match="Unknown model"):
        ks.create("model", "os:getcwd")
