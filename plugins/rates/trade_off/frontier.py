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
from karush.plugins.rates.evaluate.text_table import format_table
from karush.plugins.rates.fitting import fit
from karush.plugins.rates.problem import RateProblem
from karush.toolkit.data import Dataset, is_stream, read_stream
from karush.toolkit.training import as_network, assign_values, current_values, gather_dataset

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@attrs.frozen(eq=False, repr=False)
class Frontier:
    """The trade-off between an objective and a bound, which `rates.frontier` returns."""

    bounds: Array
    """The values of the bound, (k,)."""
    classifiers: tuple[Classifier, ...]
    """One for each bound. Where none was feasible, it is the closest."""

    @property
    def objectives(self) -> Array:
        """Each classifier's objective on the training rows, (k,)."""
        return np.array([each.verdict.objective for each in self.classifiers])

    @property
    def feasible(self) -> Array:
        """Whether each classifier meets its constraints on the training rows, (k,)."""
        return np.array([each.verdict.feasible for each in self.classifiers])

    def plot(self, path: FilePath | None = None, *, label: str = "bound") -> "Figure":
        """The objective against the bound, on the training rows. With `path`, it is also saved."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        order = np.argsort(self.bounds)
        bounds = self.bounds[order]
        objectives = self.objectives[order]
        feasible = self.feasible[order]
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
        return "\n".join(format_table(("bound", "objective", ""), cells))


def frontier(
    model: Any,
    problem: Callable[[float], RateProblem],
    x: Any,
    y: Any = None,
    *,
    bounds: Iterable[float],
    **options: Any,
) -> Frontier:
    """Fit `problem(bound)` for each of `bounds`, to show what a requirement costs.

    Args:
        model: As in `rates.fit`. Each fit starts from it as it is now, and it is left unchanged.
        problem: A function from a bound to a `RateProblem`.
        x: The features, (n, ...).
        y: The labels, (n,).
        bounds: The values to try.
        **options: Those of `rates.fit`, except `checkpoint` and `on_infeasible`.

    Returns:
        A classifier for each bound.

    Example:
        >>> import numpy as np
        >>> from karush import rates
        >>> def with_floor(floor):
        ...     return rates.RateProblem("fpr()", [rates.recall() >= floor])
        >>> scores = np.array([0.1, 0.3, 0.4, 0.9])
        >>> found = rates.frontier(None, with_floor, scores, [0, 1, 0, 1], bounds=[0.5, 1], solver="thresholds")
        >>> found.objectives.round(2).tolist()
        [0.0, 0.5]
    """
    check_options(fit, options)
    values = np.array(list(bounds), float)
    if not callable(problem) or values.ndim != 1 or not len(values):
        raise InputError("frontier takes a function from a bound to a RateProblem, and at least one bound.")
    refused = options.keys() & {"checkpoint", "on_infeasible"}
    if refused:
        raise InputError(f"frontier does not take {min(refused)}=.")
    # Every fit needs the rows of a stream, which can be read only once.
    options |= read_stream(x=x, y=y, **{name: options.get(name) for name in ("groups", "weights", "counts", "key")})
    if is_stream(options.get("validation")):
        options["validation"] = gather_dataset(Dataset(options["validation"]))
    options["datasets"] = {name: gather_dataset(each) for name, each in (options.get("datasets") or {}).items()}
    classifiers = []
    for bound in values.tolist():
        with _borrow(model, options["x"], options.get("seed", 0)) as start:
            classifiers.append(fit(start, problem(bound), on_infeasible="keep", **options))
    return Frontier(values, tuple(classifiers))


@contextmanager
def _borrow(model: Any, x: Any, seed: int) -> Iterator[Any]:
    """A model to train that leaves `model` as it was."""
    backend = backend_of(model)
    if isinstance(model, Module):
        yield copy.deepcopy(model)
    elif backend is not None:
        data = Dataset(x).check()
        network = as_network(model, data.x[:1], backend, seed, layout=data.layout)
        before = current_values(network)
        try:
            yield model
        finally:
            assign_values(network, before)
    else:
        yield model
