"""The job file of `karush fit`."""

import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import attrs

from karush.core.errors import InputError, check_choice, check_options
from karush.toolkit.tables.reading import is_parquet
from karush.toolkit.tables.table import Notation

Section = TypeVar("Section")


def _typed(kind: type, name: str, default: Any = None) -> Any:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        entries = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        if value is not None and not (isinstance(value, kind) and all(isinstance(each, str) for each in entries)):
            raise InputError(f"{field.name} must be {name}, but got {value!r}.")

    return attrs.field(default=default, validator=check)


@attrs.frozen(kw_only=True)
class Data:
    train: str = _typed(str, "a path", attrs.NOTHING)
    target: str = _typed(str, "a column's name", attrs.NOTHING)
    test: str | None = _typed(str, "a path")
    drop: list[str] = _typed(list, "a list of column names", attrs.Factory(list))
    weights: str | None = _typed(str, "a column's name")
    offset: str | None = _typed(str, "a column's name")
    columns: dict[str, str] | None = _typed(dict, "a table of names and kinds")
    decimal: str | None = _typed(str, "text")
    date_order: str | None = _typed(str, "text")

    @property
    def roles(self) -> dict[str, str]:
        return {"target": self.target} | ({"weights": self.weights} if self.weights else {})

    def notation(self) -> Notation:
        return Notation(self.decimal, self.date_order)


@attrs.frozen(kw_only=True)
class Job:
    data: Data
    model: dict[str, Any]
    output: str | None = _typed(str, "a path")
    report: str | None = _typed(str, "a path")
    backend: str | None = _typed(str, "a name")


def read_job(path: Path) -> Job:
    try:
        job = _section(Job, "the file", tomllib.loads(path.read_text(encoding="utf-8-sig")))
        return attrs.evolve(job, data=_section(Data, "[data]", job.data), model=_model(job.model))
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot use {path}: {getattr(error, 'strerror', error)}") from error


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, a file that cannot be written or that would replace another one of the command."""
    taken = [path for path in inputs if path]
    for path in filter(None, outputs):
        if not path.resolve().parent.is_dir() or path.is_dir():
            raise InputError(f"Cannot write {path}: it must be a file in a folder that exists.")
        for other in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise InputError(f"Writing {path} would overwrite {other}, which this command also uses.")
            if is_parquet(path) and path.resolve().is_relative_to(other.resolve()):
                raise InputError(f"Writing {path} would add to the rows of {other}, which this command reads.")
        taken.append(path)


def check_page(path: Path | None) -> None:
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report is an HTML page, so its name must end in .html, but got {path}.")


def _section(record: type[Section], name: str, table: Any) -> Section:
    if not isinstance(table, dict):
        raise InputError(f"{name} must be a table, but got {table!r}.")
    check_options(record, table)
    for field in attrs.fields(record):  # type: ignore[arg-type]
        if field.default is attrs.NOTHING and field.name not in table:
            raise InputError(f"{name} needs the key {field.name!r}.")
    return record(**table)


def _model(table: Any) -> dict[str, Any]:
    if not isinstance(table, dict) or "kind" not in table:
        raise InputError("[model] needs the key 'kind', which is 'constrained' or 'diglm'.")
    check_choice("kind of model", table["kind"], ("constrained", "diglm"))
    return table
