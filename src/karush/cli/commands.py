"""The commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from karush.core import registry
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import check_choice
from karush.core.hooks import KINDS
from karush.toolkit.terminal import show_json, show_table

app = typer.Typer(
    help="Learning with hard requirements, on torch or TensorFlow.",
    epilog="Exit codes: 0 done, 1 could not finish, 2 bad input, 3 infeasible fit, "
    "4 a requirement fails in evaluate or audit, 130 interrupted.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

BackendOption = Annotated[str | None, Option(metavar="NAME", help="torch or tensorflow.")]
Model = Annotated[Path, Argument(help="A model that `karush fit` or an estimator saved.")]
Data = Annotated[
    Path, Argument(help="A CSV, .xlsx or Parquet file, or a folder of Parquet files. Columns are matched by name.")
]
Output = Annotated[Path | None, Option(help="A .csv or .parquet file. The default is CSV on standard output.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help="The decimal mark, if the file does not show it: . or ,")]
DateOrder = Annotated[str | None, Option(metavar="PART", help="What comes first in 01/02/2024: day or month.")]


@app.command()
def fit(
    job: Annotated[Path, Argument(help="A TOML job file.")], backend: BackendOption = None, json: Json = False
) -> None:
    """Train the model in a job file, save it, and write a report.

    An infeasible fit writes its report, saves no model, and exits with 3.
    """
    from karush.cli.fitting import run_job

    raise typer.Exit(run_job(job, backend, json))


@app.command()
def predict(
    model: Model,
    data: Data,
    output: Output = None,
    column: Annotated[str, Option(metavar="NAME", help="The name of the new column.")] = "prediction",
    details: Annotated[bool, Option("--details", help="Add the score or an interval, and reason codes.")] = False,
    quantiles: Annotated[
        str | None, Option(metavar="LEVELS", help="Add a regressor's quantiles, such as 0.05,0.5,0.95.")
    ] = None,
    interval: Annotated[
        float | None, Option(metavar="LEVEL", help="Add a regressor's prediction interval, such as 0.9.")
    ] = None,
    backend: BackendOption = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    json: Json = False,
) -> None:
    """Copy a table with a column of predictions added, a chunk of rows at a time.

    A model of the kind "density" adds each row's log density and whether it is an outlier.
    """
    from karush.cli.predicting import WantedColumns, parse_levels, predict_file
    from karush.toolkit.tables import Notation

    wanted = WantedColumns(column, details, parse_levels(quantiles), interval)
    predict_file(model, data, Notation(decimal, date_order), wanted, backend=backend, output=output, as_json=json)


@app.command()
def impute(
    model: Model,
    data: Data,
    output: Output = None,
    seed: Annotated[int | None, Option(min=0, help="Draw each value at random, as multiple imputation needs.")] = None,
    backend: BackendOption = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    json: Json = False,
) -> None:
    """Copy a table with its missing values filled in by a density model or a DIGLM. Other cells stay as they are."""
    from karush.cli.generating import impute_file
    from karush.toolkit.tables import Notation

    impute_file(model, data, Notation(decimal, date_order), backend=backend, output=output, seed=seed, as_json=json)


@app.command()
def evaluate(
    model: Model,
    data: Data,
    report: Annotated[Path | None, Option(help="An HTML page to write.")] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="The label column, if not the one in the fit.")] = None,
    weights: Annotated[
        str | None, Option(metavar="NAME", help='A column of how much each row matters. "" drops that of the fit.')
    ] = None,
    counts: Annotated[
        str | None, Option(metavar="NAME", help='A column of how many rows each stands for. "" drops that of the fit.')
    ] = None,
    backend: BackendOption = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    json: Json = False,
) -> None:
    """Count a model's requirements on labelled rows. Exits with 4 if one fails, so it can gate a release."""
    from karush.cli.evaluating import evaluate_file
    from karush.toolkit.tables import Notation

    notation = Notation(decimal, date_order)
    roles = {"target": target, "weights": weights, "counts": counts}
    raise typer.Exit(evaluate_file(model, data, notation, backend=backend, roles=roles, page=report, as_json=json))


@app.command()
def audit(
    data: Data,
    decision: Annotated[str, Option(metavar="NAME", help="The column of decisions, from any source.")],
    require: Annotated[list[str], Option(metavar="RULE", help="A rule in the rate language. Repeat it for more.")],
    target: Annotated[
        str | None, Option(metavar="NAME", help="The column of labels, which is empty where one has not arrived.")
    ] = None,
    positive: Annotated[str | None, Option(metavar="LABEL", help="The positive decision, if not 1 or true.")] = None,
    positive_label: Annotated[
        str | None, Option(metavar="LABEL", help="The label that calls for that decision, if it is spelt differently.")
    ] = None,
    period: Annotated[
        str | None, Option(metavar="NAME", help="A column of months, dates or the like, for an alarm over time.")
    ] = None,
    weights: Annotated[str | None, Option(metavar="NAME", help="A column of how much each row matters.")] = None,
    counts: Annotated[str | None, Option(metavar="NAME", help="A column of how many rows each stands for.")] = None,
    confidence: Annotated[float, Option(help="The level of the tests.")] = 0.95,
    prove: Annotated[bool, Option("--prove", help="Exit with 4 unless every rule is certified.")] = False,
    report: Annotated[Path | None, Option(help="An HTML page to write.")] = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    json: Json = False,
) -> None:
    """Find each rule certified, violated or inconclusive on a table of decisions. Exits with 4 if one is violated."""
    from karush.cli.audit import AuditColumns, audit_file
    from karush.toolkit.tables import Notation

    columns = AuditColumns(decision, target, period, weights, counts)
    code = audit_file(
        data,
        require,
        columns,
        Notation(decimal, date_order),
        positive=positive,
        positive_label=positive_label,
        confidence=confidence,
        needs_proof=prove,
        page=report,
        as_json=json,
    )
    raise typer.Exit(code)


@app.command()
def sample(
    model: Model,
    rows: Annotated[int, Option(min=1, help="How many rows to draw.")],
    output: Output = None,
    given: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A value that every row has, in a column or the label. Repeat it for more."),
    ] = None,
    seed: Annotated[int | None, Option(min=0, help="Makes the rows the same each time.")] = None,
    offset: Annotated[float | None, Option(help="The offset of every row, for a model fitted with one.")] = None,
    backend: BackendOption = None,
    json: Json = False,
) -> None:
    """Draw synthetic rows from a density model, or from a DIGLM with their labels."""
    from karush.cli.generating import sample_file

    sample_file(model, rows, given or [], backend=backend, output=output, seed=seed, offset=offset, as_json=json)


@app.command()
def demo(
    part: Annotated[str | None, Argument(help="rates, nodes or diglm. The default is all three.")] = None,
    backend: BackendOption = None,
    output: Annotated[Path, Option(help="The folder for the pictures.")] = Path("demo-output"),
) -> None:
    """Run the reference problems, print each figure beside the published one, and draw them."""
    from karush.demo import PARTS, run

    if part is not None:
        check_choice("demo", part, PARTS)
    with use_backend(get_backend(backend=backend)):
        for name in [part] if part else PARTS:
            show_table([(f"{name} on {get_backend().name}", "Karush", "Reference"), *run(name, output)])
            print()
    print(f"The pictures are in {output}.")


@app.command()
def plugins(json: Json = False) -> None:
    """List every component with its provider, and say why any is unavailable."""
    rows = []
    for provider in registry.providers():
        source = {"provider": provider.name, "version": provider.version}
        for spec in provider.specs:
            obstacle = provider.obstacle(spec) or ""
            rows.append(
                {"kind": spec.kind, "name": spec.name, **source, "summary": spec.summary, "unavailable": obstacle}
            )
        if provider.failure:
            cause = f"The plugin failed to load: {provider.failure!r}"
            rows.append({"kind": "", "name": "", **source, "summary": "", "unavailable": cause})
    rows.sort(key=lambda row: (*KINDS, "").index(row["kind"]))
    if json:
        show_json(rows)
        return
    table = [["kind", "name", "provider", "version", "summary"]]
    for row in rows:
        remark = f"UNAVAILABLE. {row['unavailable']}" if row["unavailable"] else row["summary"]
        table.append([row["kind"], row["name"], row["provider"], row["version"], remark])
    show_table(table)


@app.command()
def new_plugin(
    folder: Annotated[Path, Argument(help="A new folder. The package and its component are named after it.")],
    kind: Annotated[
        str,
        Option(
            help="solver, selector, rate, surrogate, model, node, closed_form_node, node_solver, flow, glm or link."
        ),
    ],
) -> None:
    """Write an installable plugin package, with a small working component and its tests."""
    from karush.cli.scaffold import write_plugin

    write_plugin(folder, kind)
