"""Brings the record of a classifier from file format 1 to the present one, without what that format gave away."""

from karush.core.storage import Record
from karush.plugins.rates.evaluate.disclosure import is_small, name_lines
from karush.plugins.rates.evaluate.overlap import NoisyFilter


def upgrade_version_1(record: Record) -> Record:
    """Replace the hashes of the rows by a noisy filter, drop their digest, and mark the small groups."""
    constraints = record["problem"]["subject_to"]
    upgraded = dict(record)
    for key, lines in (
        ("verdict", "requirements"),
        ("validation_verdict", "requirements"),
        ("certificate", "findings"),
    ):
        if record[key] is not None:
            upgraded[key] = {**record[key], lines: _mark_small_groups(record[key][lines], constraints)}

    small_lines = [line["name"] for line in record["verdict"]["requirements"] if is_small(line["rows"])]
    provenance = record["provenance"]
    groups = {
        text: [group for group in known if not any(_names_group(line, group) for line in small_lines)]
        for text, known in provenance["groups"].items()
    }
    noisy_filter = NoisyFilter.from_version_1(provenance["sketch"]).to_record()
    return {**upgraded, "provenance": {"groups": groups, "filter": noisy_filter, "features": provenance["features"]}}


def _mark_small_groups(lines: list[Record], constraints: dict[str, str]) -> list[Record]:
    """The file has only each line's smallest denominator, which stands in for the size of its group."""
    ungrouped = {name for name, text in constraints.items() if "by=" not in text and "where=" not in text}
    small = {line["name"] for line in lines if is_small(line["rows"]) and line["name"] not in ungrouped}
    names = name_lines([line["name"] for line in lines], small, constraints)
    return [{**line, "public_name": names.get(line["name"])} for line in lines]


def _names_group(line: str, group: tuple[object, ...]) -> bool:
    """A line's name ends in tags such as "[sex=F, race=Other]". One without tags may be about any of the groups."""
    if not group:
        return False
    return not line.endswith("]") or all(f"={value}," in line or f"={value}]" in line for value in group)
