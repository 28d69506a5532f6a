"""Learns the rules of 4 x 4 Sudoku from solved puzzles alone, as the equality constraints of a QP layer.

A board is 64 numbers, one for each cell and digit. The layer gives the board u >= 0 that is closest to the clues
among those with A (u - 1/4) = 0, and A starts as noise. After Amos and Kolter, "OptNet" (2017).
"""

from itertools import permutations

import numpy as np

import karush as ks
from karush import nodes, ops


def all_boards():
    boards = [()]
    for _ in range(4):
        boards = [(*rows, row) for rows in boards for row in permutations(range(4)) if fits(rows, row)]
    return np.array(boards).reshape(-1, 16)


def fits(rows, row):
    same_boxes = len(rows) % 2 and set(rows[-1][:2]) & set(row[:2])
    return not same_boxes and all(a != b for earlier in rows for a, b in zip(earlier, row, strict=True))


def draw_puzzles(solutions, boards, count, random):
    """Puzzles with about half of their cells given, and with exactly one solution among all `boards`."""
    answers, given = solutions[random.integers(len(solutions), size=3 * count)], random.random((3 * count, 16)) < 0.5
    unique = ((answers[:, None] == boards) | ~given[:, None]).all(axis=2).sum(axis=1) == 1
    answers, given = np.eye(4)[answers[unique][:count]], given[unique][:count, :, None]
    return (answers * given).reshape(-1, 64), answers.reshape(-1, 64)


def main(steps=450):
    random, boards = np.random.default_rng(0), all_boards()
    seen, unseen = np.split(random.permutation(boards), [240])
    rules = ks.get_backend().variable(random.normal(size=(40, 64)) / 8)

    def solve(clues):
        return nodes.QP()(0.1 * np.eye(64), -clues, G=-np.eye(64), h=np.zeros(64), A=rules, b=ops.sum(rules, 1) / 4)

    def solved(clues, answers):
        guesses = ops.to_numpy(solve(clues)).reshape(-1, 16, 4).argmax(axis=2)
        return (guesses == answers.reshape(-1, 16, 4).argmax(axis=2)).all(axis=1).mean()

    clues, answers = draw_puzzles(seen, boards, 2000, random)
    held_out = draw_puzzles(unseen, boards, 300, random)
    before = solved(*held_out)
    problem = ks.FunctionProblem(
        [rules],
        lambda batch: ops.mean((solve(batch["clues"]) - batch["answers"]) ** 2),
        data={"clues": clues, "answers": answers},
    )
    optimizer = ks.Optimizer("adam", 0.03)
    ks.create("solver", "gradient").solve(
        problem, ks.Training(steps=steps, batch_size=32, optimizer=optimizer, snapshots=1, seed=0)
    )
    after = solved(*held_out)
    print(f"Puzzles solved, on boards never seen: {before:.0%} before training and {after:.0%} after")
    return before, after


if __name__ == "__main__":
    main()
