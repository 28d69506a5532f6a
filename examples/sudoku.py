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
    """Whether `row` may follow `rows`, with no digit twice in a box or a column."""
    completes_boxes = len(rows) % 2 == 1
    if completes_boxes and set(rows[-1][:2]) & set(row[:2]):
        return False
    return all(above != digit for earlier in rows for above, digit in zip(earlier, row, strict=True))


def draw_puzzles(solutions, boards, count, random):
    """Puzzles with about half of their cells given, and with exactly one solution among all `boards`."""
    digits = solutions[random.integers(len(solutions), size=3 * count)]
    is_given = random.random((3 * count, 16)) < 0.5
    board_matches = ((digits[:, None] == boards) | ~is_given[:, None]).all(axis=2)
    kept = np.flatnonzero(board_matches.sum(axis=1) == 1)[:count]
    answers = np.eye(4)[digits[kept]]
    clues = np.where(is_given[kept, :, None], answers, 0)
    return clues.reshape(-1, 64), answers.reshape(-1, 64)


def main(steps=450):
    random = np.random.default_rng(0)
    boards = all_boards()
    seen, unseen = np.split(random.permutation(boards), [240])
    rules = ks.get_backend().variable(random.normal(size=(40, 64)) / 8)

    def solve(clues):
        return nodes.QP()(0.1 * np.eye(64), -clues, A=rules, b=ops.sum(rules, 1) / 4, lower=0.0)

    def share_solved(clues, answers):
        guesses = ops.to_numpy(solve(clues)).reshape(-1, 16, 4).argmax(axis=2)
        return (guesses == answers.reshape(-1, 16, 4).argmax(axis=2)).all(axis=1).mean()

    clues, answers = draw_puzzles(seen, boards, 2000, random)
    held_out = draw_puzzles(unseen, boards, 300, random)
    before = share_solved(*held_out)
    problem = ks.FunctionProblem(
        [rules],
        lambda batch: ops.mean((solve(batch["clues"]) - batch["answers"]) ** 2),
        data={"clues": clues, "answers": answers},
    )
    training = ks.Training(steps=steps, batch_size=32, optimizer=ks.Optimizer("adam", 0.03), snapshots=1, seed=0)
    ks.create("solver", "gradient").solve(problem, training)
    after = share_solved(*held_out)
    print(f"Puzzles solved, on boards never seen: {before:.0%} before training and {after:.0%} after")
    return before, after


if __name__ == "__main__":
    main()
