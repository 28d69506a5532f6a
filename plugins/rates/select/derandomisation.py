"""Chooses the hash's salt so that the decisions drawn on the fit's rows meet the constraints too.

A mixture that is just feasible in expectation fails about half of its draws. Rows fall into buckets, and the salt
turns each bucket's draws by its own angle. That leaves every new row's chances as they were.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

import attrs
import numpy as np
from scipy import sparse

from karush.core.arrays import Array
from karush.core.selector import TOLERANCE
from karush.plugins.rates.compile.counts import Tally
from karush.plugins.rates.compile.program import Program, ratio
from karush.plugins.rates.select.mixture import Mixture
from karush.plugins.rates.select.row_draws import TURNS, buckets, draw

_MIN_BUCKETS, _MAX_BUCKETS = 256, 4096
_RESTARTS, _SWEEPS, _PATIENCE = 4, 6, 20
_MAX_ENTRIES = 2**16
_OBJECTIVE_WEIGHT = 1e-4
"""The drawn objective should be no worse than the expected one, but the constraints come first."""


def salted(mixture: Mixture, programs: Sequence[Program], random: np.random.Generator) -> Mixture:
    if len(mixture.weights) == 1:
        return mixture
    count = min(max(4 * len(programs[0].rates), _MIN_BUCKETS), _MAX_BUCKETS)
    draws = [_Draws(mixture, program, count) for program in programs]
    tried = []
    for _ in range(_RESTARTS if count == _MIN_BUCKETS else 1):
        salt = random.integers(TURNS, size=count)
        tried.append((_descend(salt, draws), salt))
        if all(each.holds(salt) for each in draws) or not all(each.can_hold for each in draws):
            return attrs.evolve(mixture, salt=salt.astype(np.uint8))
    return attrs.evolve(mixture, salt=min(tried, key=lambda pair: pair[0])[1].astype(np.uint8))


class _Draws:
    """What each bucket adds to the numerators and denominators under each turn."""

    def __init__(self, mixture: Mixture, program: Program, count: int) -> None:
        self._program, blocks = program, (_tables(mixture, tally, count) for tally in program.tally.blocks())
        expected, settled, tables = reduce(lambda sums, more: tuple(map(add, sums, more)), blocks)
        self._target, excess = program.excess(ratio(*program.counts(expected)))
        self.can_hold = bool(excess.max(initial=0) <= TOLERANCE)
        both = sparse.vstack([program.numerators, program.denominators], "csr")
        # Measured from each bucket's first turn, most changes are zero.
        firsts = tables[np.arange(count * TURNS) // TURNS * TURNS]
        self._settled = both @ (settled + tables[::TURNS].sum(0))
        self.options = sparse.csr_array((tables - firsts) @ both.T)
        self.options.eliminate_zeros()

    def counts(self, salt: Array) -> Array:
        return np.asarray(self._settled + self.options[np.arange(len(salt)) * TURNS + salt].sum(0))

    def tangent(self, counts: Array) -> Array:
        """What each bucket and turn adds to the penalty, to first order."""
        values, bottoms = self._values(counts), np.split(counts, 2)[1]
        is_worse = bool(self._program.excess(values)[0] > self._target + TOLERANCE)
        slopes = ratio(self._program.excess_slopes(values, _OBJECTIVE_WEIGHT * is_worse)[: len(bottoms)], bottoms)
        return np.asarray(self.options @ np.append(slopes, -slopes * values[: len(bottoms)])).reshape(-1, TURNS)

    def holds(self, salt: Array) -> bool:
        return bool(self._program.excess(self._values(self.counts(salt)))[1].max(initial=0) <= TOLERANCE)

    def penalty(self, counts: Array) -> Array:
        objective, excess = self._program.excess(self._values(counts))
        shortfall = np.where(excess > TOLERANCE, excess, 0).sum(-1)
        return np.asarray(shortfall + _OBJECTIVE_WEIGHT * np.maximum(objective - self._target - TOLERANCE, 0))

    def _values(self, counts: Array) -> Array:
        rates = ratio(*np.split(counts, 2, -1))
        criteria = np.zeros((*rates.shape[:-1], len(self._program.criteria)))
        return np.concatenate([rates, criteria], -1)


def _tables(mixture: Mixture, tally: Tally, count: int) -> tuple[Any, ...]:
    """The expected table, that of the rows which no turn changes, and one of the others for each bucket and turn."""
    rows, classes = tally.rows, len(tally.classes)
    drawn = np.array([draw(rows.hashes, turn, mixture.weights).astype(np.uint16) for turn in range(TURNS)])
    expected, decisions = mixture.outcomes(tally, drawn)
    is_open = (decisions != decisions[0]).any(0)
    places = tally.cells[is_open] * classes + decisions[:, is_open]
    options = buckets(rows.hashes[is_open], count) * TURNS + np.arange(TURNS)[:, None]
    weights = np.tile(rows.weights[is_open], TURNS)
    tables = sparse.csr_array((weights, (options.ravel(), places.ravel())), (count * TURNS, tally.size))
    return expected, np.bincount(tally.cells * classes + decisions[0], rows.weights * ~is_open, tally.size), tables


def _descend(salt: Array, draws: Sequence[_Draws]) -> float:
    """Change one bucket's turn at a time, in place, while that lowers the penalty. Returns the penalty."""
    counts = [each.counts(salt) for each in draws]
    penalty = float(sum(each.penalty(own) for each, own in zip(draws, counts, strict=True)))
    width = int(np.clip(_MAX_ENTRIES // (TURNS * len(counts[0])), 1, len(salt)))
    for _ in range(_SWEEPS):
        before, untried, misses = penalty, np.ones(len(salt), bool), 0
        while penalty and misses < _PATIENCE and len(chosen := _promising(salt, draws, counts, untried)[:width]):
            untried[chosen], turns = False, salt[chosen]
            penalty = _improve(turns, chosen, draws, counts, penalty)
            misses, salt[chosen] = (misses + 1) * (turns == salt[chosen]).all(), turns
        if penalty > 0.9 * before or all(each.holds(salt) for each in draws):
            break
    return penalty


def _promising(salt: Array, draws: Sequence[_Draws], counts: Sequence[Array], untried: Array) -> Array:
    """The buckets that some other turn may improve, best first."""
    tangent = np.sum([each.tangent(own) for each, own in zip(draws, counts, strict=True)], 0)
    gains = tangent[np.arange(len(salt)), salt] - reduce(np.minimum, tangent.T)
    found = np.flatnonzero(untried & (gains > 0))
    return found[np.argsort(-gains[found])]


def _improve(turns: Array, chosen: Array, draws: Sequence[_Draws], counts: list[Array], penalty: float) -> float:
    """Take the best single change among the `chosen` buckets, again and again."""
    rows = (chosen[:, None] * TURNS + np.arange(TURNS)).ravel()
    options = [each.options[rows].toarray().reshape(len(turns), TURNS, -1) for each in draws]
    for _ in turns:
        current = [each[np.arange(len(turns)), turns, None] for each in options]
        moved = [
            (own + new - old).reshape(-1, len(own)) for own, new, old in zip(counts, options, current, strict=True)
        ]
        penalties = np.sum([each.penalty(own) for each, own in zip(draws, moved, strict=True)], 0)
        best = int(penalties.argmin())
        if penalties[best] >= penalty * (1 - 1e-9):
            break
        turns[best // TURNS], penalty = best % TURNS, float(penalties[best])
        counts[:] = [own[best] for own in moved]
    return penalty
