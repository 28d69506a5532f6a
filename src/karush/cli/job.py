"""The job file of `karush fit`: TOML with a few keys at the top, and the tables [data] and [model]."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

import attrs

from karush.core.errors import InputError, check_choice, check_options
from karush.toolkit.tables import Notation

SectionType = TypeVar("SectionType")

MODEL_KINDS = ("constrained", "diglm", "density")


def _key(kind: type, description: str, default: Any = None) -> Any:
    """A key whose value is of this kind. The entries of a list or a table are text."""

    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not None and not (isinstance(value, kind) and _holds_only_text(value)):
            raise InputError(f"{field.name} must be {description}, but got {value!r}.")

    return attrs.field(default=default, validator=check)


def _holds_only_text(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return not isinstance(value, list) or all(isinstance(entry, str) for entry in value)


@attrs.frozen(kw_only=True)
class DataSection:
    train: str = _key(str, "a path", attrs.NOTHING)
    target: str | None = _key(str, "a column's name")
    validation: str | None = _key(str, "a path")
    test: str | None = _key(str, "a path")
    drop: list[str] = _key(list, "a list of column names", attrs.Factory(list))
    weights: str | None = _key(str, "a column's name")
    counts: str | None = _key(str, "a column's name")
    offset: str | None = _key(str, "a column's name")
    columns: dict[str, str] | None = _key(dict, "a table of names and kinds")
    decimal: str | None = _key(str, "text")
    date_order: str | None = _key(str, "text")

    def __attrs_post_init__(self) -> None:
        if len(set(self.roles.values())) < len(self.roles):
            raise InputError(f"target, weights and counts must be different columns, but got {self.roles}.")

    @property
    def roles(self) -> dict[str, str]:
        """The columns that are no features, by their role."""
        names = {"target": self.target, "weights": self.weights, "counts": self.counts}
        return {role: name for role, name in names.items() if name is not None}

    def notation(self) -> Notation:
        return Notation(self.decimal, self.date_order)


@attrs.frozen(kw_only=True)
class Job:
    data: DataSection
    model: dict[str, Any]
    """The key "kind", and the estimator's arguments."""
    output: str | None = _key(str, "a path")
    report: str | None = _key(str, "a path")
    backend: str | None = _key(str, "a name")


def read_job(path: Path) -> Job:
    try:
        job = _read_section(Job, "the file", tomllib.loads(path.read_text(encoding="utf-8-sig")))
        _check_model(job.model)
        data = _read_section(DataSection, "[data]", job.data)
        _check_keys_for_kind(data, job.model["kind"])
        return attrs.evolve(job, data=data)
    except OSError as error:
        raise InputError(f"Cannot use {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot use {path}: {error}") from error


def _read_section(section_type: type[SectionType], name: str, table: Any) -> SectionType:
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table, but got {table!r}.")
    check_options(section_type, table)
    for field in attrs.fields(section_type):  # type: ignore[arg-type]
        if field.default is attrs.NOTHING and field.name not in table:
            raise InputError(f"{name} needs the key {field.name!r}.")
    return section_type(**table)


def _check_model(table: Any) -> None:
    if not isinstance(table, dict) or "kind" not in table:
        raise InputError("[model] needs the key 'kind', which is 'constrained', 'diglm' or 'density'.")
    check_choice("kind of model", table["kind"], MODEL_KINDS)


def _check_keys_for_kind(data: DataSection, kind: str) -> None:
    if kind == "density" and data.target is not None:
        raise InputError(
            "A model of the kind 'density' has no target. Leave the key out, and it models that column too."
        )
    if kind != "density" and data.target is None:
        raise InputError("[data] needs the key 'target'.")
    if data.offset and kind != "diglm":
        raise InputError("offset is for a model of the kind 'diglm'.")
    if data.validation and kind != "constrained":
        raise InputError("A validation file is for a model of the kind 'constrained'.")
