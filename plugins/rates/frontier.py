"""What a requirement costs: one fit for each value of a bound."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.dispatch import backend_of
from karush.core.errors import InputError, check_options
from karush.core.module import Module
from karush.core.storage import FilePath, replacing
from karush.plugins.rates.classifier import Classifier
from karush.plugins.rates.compile.rows import Dataset, read_features
from karush.plugins.rates.evaluate.text_table import table
from karush.plugins.rates.fitting import fit
from karush.plugins.rates.problem import RateProblem
from karush.toolkit.data import is_stream, read_stream
from karush.toolkit.training import current_values, holding

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@attrs.frozen(eq=False, repr=False)
class Frontier:
    """A classifier for each bound. Where none was feasible, it is the closest."""

    bounds: Array
    classifiers: tuple[Classifier, ...]

    @property
    def objectives(self) -> Array:
        return np.array([each.verdict.objective for each in self.classifiers])

    @property
    def feasible(self) -> Array:
        return np.array([each.verdict.feasible for each in self.classifiers])

    def plot(self, path: FilePath | None = None, *, label: str = "bound") -> "Figure":
        """The objective against the bound, on the training rows. With `path`, it is also saved."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes, order = figure.subplots(), np.argsort(self.bounds)
        bounds, objectives, feasible = self.bounds[order], self.objectives[order], self.feasible[order]
        axes.plot(bounds[feasible], objectives[feasible], "o-", label="feasible")
        if not feasible.all():
            axes.plot(bounds[~feasible], objectives[~feasible], "x", color="tab:red", label="closest, not feasible")
            axes.legend()
        axes.set_xlabel(label, parse_math=False)
        axes.set_ylabel(self.classifiers[0].problem.goal.partition(" ")[2], parse_math=False)
        axes.grid(alpha=0.3)
        if path is not None:
            with replacing(path) as temporary:
                figure.savefig(temporary, format=temporary.suffix[1:] or "png")
        return figure

    def __repr__(self) -> str:
        rows = zip(self.bounds, self.objectives, self.feasible, strict=True)
        cells = [
            (f"{bound:g}", f"{value:.4f}", "feasible" if holds else "not feasible") for bound, value, holds in rows
        ]
        return "\n".join(table(("bound", "objective", ""), cells))


def frontier(
    model: Any,
    problem: Callable[[float], RateProblem],
    x: Any,
    y: Any = None,
    *,
    bounds: Iterable[float],
    **options: Any,
) -> Frontier:
    """Fit `problem(bound)` for each of `bounds`, each from `model` as it is now. The options are those of `fit`."""
    check_options(fit, options)
    values = np.array(list(bounds), float)
    if not callable(problem) or values.ndim != 1 or not len(values):
        raise InputError("frontier takes a function from a bound to a RateProblem, and at least one bound.")
    if refused := options.keys() & {"checkpoint", "on_infeasible"}:
        raise InputError(f"frontier does not take {min(refused)}=.")
    classifiers = []
    # Every fit needs the rows of a stream, which can be read only once.
    options |= read_stream(x=x, y=y, **{name: options.get(name) for name in ("groups", "weights", "key")})
    if is_stream(options.get("validation")):
        options["validation"] = Dataset(options["validation"]).pooled()
    options["datasets"] = {name: each.pooled() for name, each in (options.get("datasets") or {}).items()}
    for bound in values.tolist():
        with _borrowed(model, options["x"], options.get("seed", 0)) as start:
            classifiers.append(fit(start, problem(bound), on_infeasible="keep", **options))
    return Frontier(values, tuple(classifiers))


@contextmanager
def _borrowed(model: Any, x: Any, seed: int) -> Iterator[Any]:
    """A model to train that leaves `model` as it was."""
    if isinstance(model, Module):
        yield copy.deepcopy(model)
    elif backend := backend_of(model):
        network = backend.network(model, read_features(x)[:1], seed)
        with holding(network, current_values(network)):
            yield model
    else:
        yield model
