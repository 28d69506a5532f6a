"""Solves problems of Hock and Schittkowski (1981) from their starts, with default settings, beside SciPy's SLSQP.

Each entry has the start, the objective, the optimal value, and any equalities (= 0), inequalities (>= 0) and bounds.
"""

import argparse
import time
import warnings
from math import inf, pi

import numpy as np
from scipy import optimize

import karush as ks
from karush import nodes
from karush.ops import cos, exp, log, sin, sqrt, stack

R2 = 2**0.5


def rosenbrock(a, b):
    return 100 * (b - a**2) ** 2 + (1 - a) ** 2


def hs77(a, b, c, d, e):
    return (a - 1) ** 2 + (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6


def hs111(*u):
    costs = [-6.089, -17.164, -34.054, -5.914, -24.721, -14.986, -24.1, -10.708, -26.662, -22.179]
    return sum(x * (cost + log(x / sum(u))) for x, cost in zip(u, costs, strict=True))


def balances(*u):
    return [
        u[0] + 2 * u[1] + 2 * u[2] + u[5] + u[9] - 2,
        u[3] + 2 * u[4] + u[5] + u[6] - 1,
        u[2] + u[6] + u[7] + 2 * u[8] + u[9] - 1,
    ]


# fmt: off
PROBLEMS = {
    1: ([-2, 1], rosenbrock, 0, {"low": [-inf, -1.5]}),
    3: ([10, 1], lambda a, b: b + 1e-5 * (b - a) ** 2, 0, {"low": [-inf, 0]}),
    4: ([1.125, 0.125], lambda a, b: (a + 1) ** 3 / 3 + b, 8 / 3, {"low": [1, 0]}),
    5: ([0, 0], lambda a, b: sin(a + b) + (a - b) ** 2 - 1.5 * a + 2.5 * b + 1, -(3**0.5) / 2 - pi / 3,
        {"low": [-1.5, -3], "high": [4, 3]}),
    6: ([-1.2, 1], lambda a, b: (1 - a) ** 2, 0, {"eq": lambda a, b: [10 * (b - a**2)]}),
    7: ([2, 2], lambda a, b: log(1 + a**2) - b, -(3**0.5), {"eq": lambda a, b: [(1 + a**2) ** 2 + b**2 - 4]}),
    8: ([2, 1], lambda a, b: 0 * a - 1, -1, {"eq": lambda a, b: [a**2 + b**2 - 25, a * b - 9]}),
    9: ([0, 0], lambda a, b: sin(pi * a / 12) * cos(pi * b / 16), -0.5, {"eq": lambda a, b: [4 * a - 3 * b]}),
    10: ([-10, 10], lambda a, b: a - b, -1, {"ge": lambda a, b: [-3 * a**2 + 2 * a * b - b**2 + 1]}),
    11: ([4.9, 0.1], lambda a, b: (a - 5) ** 2 + b**2 - 25, -8.498464223, {"ge": lambda a, b: [b - a**2]}),
    12: ([0, 0], lambda a, b: a**2 / 2 + b**2 - a * b - 7 * a - 7 * b, -30,
         {"ge": lambda a, b: [25 - 4 * a**2 - b**2]}),
    13: ([-2, -2], lambda a, b: (a - 2) ** 2 + b**2, 1, {"ge": lambda a, b: [(1 - a) ** 3 - b], "low": 0}),
    14: ([2, 2], lambda a, b: (a - 2) ** 2 + (b - 1) ** 2, 9 - 2.875 * 7**0.5,
         {"eq": lambda a, b: [a - 2 * b + 1], "ge": lambda a, b: [1 - a**2 / 4 - b**2]}),
    15: ([-2, 1], rosenbrock, 306.5, {"ge": lambda a, b: [a * b - 1, a + b**2], "high": [0.5, inf]}),
    16: ([-2, 1], rosenbrock, 0.25, {"ge": lambda a, b: [a + b**2, a**2 + b], "low": [-0.5, -inf], "high": [0.5, 1]}),
    17: ([-2, 1], rosenbrock, 1, {"ge": lambda a, b: [b**2 - a, a**2 - b], "low": [-0.5, -inf], "high": [0.5, 1]}),
    18: ([2, 2], lambda a, b: 0.01 * a**2 + b**2, 5,
         {"ge": lambda a, b: [a * b - 25, a**2 + b**2 - 25], "low": [2, 0], "high": 50}),
    19: ([20.1, 5.84], lambda a, b: (a - 10) ** 3 + (b - 20) ** 3, -6961.81381,
         {"ge": lambda a, b: [(a - 5) ** 2 + (b - 5) ** 2 - 100, 82.81 - (b - 5) ** 2 - (a - 6) ** 2],
          "low": [13, 0], "high": 100}),
    21: ([-1, -1], lambda a, b: 0.01 * a**2 + b**2 - 100, -99.96,
         {"ge": lambda a, b: [10 * a - b - 10], "low": [2, -50], "high": 50}),
    22: ([2, 2], lambda a, b: (a - 2) ** 2 + (b - 1) ** 2, 1, {"ge": lambda a, b: [2 - a - b, b - a**2]}),
    23: ([3, 1], lambda a, b: a**2 + b**2, 2,
         {"ge": lambda a, b: [a + b - 1, a**2 + b**2 - 1, 9 * a**2 + b**2 - 9, a**2 - b, b**2 - a],
          "low": -50, "high": 50}),
    24: ([1, 0.5], lambda a, b: ((a - 3) ** 2 - 9) * b**3 / (27 * 3**0.5), -1,
         {"ge": lambda a, b: [a / 3**0.5 - b, a + 3**0.5 * b, 6 - a - 3**0.5 * b], "low": 0}),
    26: ([-2.6, 2, 2], lambda a, b, c: (a - b) ** 2 + (b - c) ** 4, 0,
         {"eq": lambda a, b, c: [(1 + b**2) * a + c**4 - 3]}),
    27: ([2, 2, 2], lambda a, b, c: 0.01 * (a - 1) ** 2 + (b - a**2) ** 2, 0.04,
         {"eq": lambda a, b, c: [a + c**2 + 1]}),
    28: ([-4, 1, 1], lambda a, b, c: (a + b) ** 2 + (b + c) ** 2, 0, {"eq": lambda a, b, c: [a + 2 * b + 3 * c - 1]}),
    29: ([1, 1, 1], lambda a, b, c: -a * b * c, -16 * R2, {"ge": lambda a, b, c: [48 - a**2 - 2 * b**2 - 4 * c**2]}),
    30: ([1, 1, 1], lambda a, b, c: a**2 + b**2 + c**2, 1,
         {"ge": lambda a, b, c: [a**2 + b**2 - 1], "low": [1, -10, -10], "high": 10}),
    31: ([1, 1, 1], lambda a, b, c: 9 * a**2 + b**2 + 9 * c**2, 6,
         {"ge": lambda a, b, c: [a * b - 1], "low": [-10, 1, -10], "high": [10, 10, 1]}),
    32: ([0.1, 0.7, 0.2], lambda a, b, c: (a + 3 * b + c) ** 2 + 4 * (a - b) ** 2, 1,
         {"eq": lambda a, b, c: [1 - a - b - c], "ge": lambda a, b, c: [6 * b + 4 * c - a**3 - 3], "low": 0}),
    33: ([0, 0, 3], lambda a, b, c: (a - 1) * (a - 2) * (a - 3) + c, R2 - 6,
         {"ge": lambda a, b, c: [c**2 - a**2 - b**2, a**2 + b**2 + c**2 - 4], "low": 0, "high": [inf, inf, 5]}),
    34: ([0, 1.05, 2.9], lambda a, b, c: -a, -np.log(np.log(10)),
         {"ge": lambda a, b, c: [b - exp(a), c - exp(b)], "low": 0, "high": [100, 100, 10]}),
    35: ([0.5] * 3, lambda a, b, c: 9 - 8 * a - 6 * b - 4 * c + 2 * a**2 + 2 * b**2 + c**2 + 2 * a * (b + c), 1 / 9,
         {"ge": lambda a, b, c: [3 - a - b - 2 * c], "low": 0}),
    36: ([10] * 3, lambda a, b, c: -a * b * c, -3300,
         {"ge": lambda a, b, c: [72 - a - 2 * b - 2 * c], "low": 0, "high": [20, 11, 42]}),
    37: ([10] * 3, lambda a, b, c: -a * b * c, -3456,
         {"ge": lambda a, b, c: [72 - a - 2 * b - 2 * c, a + 2 * b + 2 * c], "low": 0, "high": 42}),
    38: ([-3, -1, -3, -1], lambda a, b, c, d: rosenbrock(a, b) + 90 * (d - c**2) ** 2 + (1 - c) ** 2
         + 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1), 0, {"low": -10, "high": 10}),
    39: ([2] * 4, lambda a, b, c, d: -a, -1, {"eq": lambda a, b, c, d: [b - a**3 - c**2, a**2 - b - d**2]}),
    40: ([0.8] * 4, lambda a, b, c, d: -a * b * c * d, -0.25,
         {"eq": lambda a, b, c, d: [a**3 + b**2 - 1, a**2 * d - c, d**2 - b]}),
    41: ([2] * 4, lambda a, b, c, d: 2 - a * b * c, 52 / 27,
         {"eq": lambda a, b, c, d: [a + 2 * b + 2 * c - d], "low": 0, "high": [1, 1, 1, 2]}),
    42: ([1] * 4, lambda a, b, c, d: (a - 1) ** 2 + (b - 2) ** 2 + (c - 3) ** 2 + (d - 4) ** 2, 28 - 10 * R2,
         {"eq": lambda a, b, c, d: [a - 2, c**2 + d**2 - 2]}),
    43: ([0] * 4, lambda a, b, c, d: a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d, -44,
         {"ge": lambda a, b, c, d: [8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
                                    10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
                                    5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d]}),
    44: ([0] * 4, lambda a, b, c, d: a - b - c - a * c + a * d + b * c - b * d, -15,
         {"ge": lambda a, b, c, d: [8 - a - 2 * b, 12 - 4 * a - b, 12 - 3 * a - 4 * b, 8 - 2 * c - d, 8 - c - 2 * d,
                                    5 - c - d], "low": 0}),
    45: ([2] * 5, lambda a, b, c, d, e: 2 - a * b * c * d * e / 120, 1, {"low": 0, "high": [1, 2, 3, 4, 5]}),
    46: ([R2 / 2, 1.75, 0.5, 2, 2], lambda a, b, c, d, e: hs77(a, b, c, d, e) - (a - 1) ** 2, 0,
         {"eq": lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 1, b + c**4 * d**2 - 2]}),
    48: ([3, 5, -3, 2, -2], lambda a, b, c, d, e: (a - 1) ** 2 + (b - c) ** 2 + (d - e) ** 2, 0,
         {"eq": lambda a, b, c, d, e: [a + b + c + d + e - 5, c - 2 * (d + e) + 3]}),
    49: ([10, 7, 2, -3, 0.8], lambda a, b, c, d, e: (a - b) ** 2 + (c - 1) ** 2 + (d - 1) ** 4 + (e - 1) ** 6, 0,
         {"eq": lambda a, b, c, d, e: [a + b + c + 4 * d - 7, c + 5 * e - 6]}),
    50: ([35, -31, 11, 5, -5], lambda a, b, c, d, e: (a - b) ** 2 + (b - c) ** 2 + (c - d) ** 4 + (d - e) ** 2, 0,
         {"eq": lambda a, b, c, d, e: [a + 2 * b + 3 * c - 6, b + 2 * c + 3 * d - 6, c + 2 * d + 3 * e - 6]}),
    52: ([2] * 5, lambda a, b, c, d, e: (4 * a - b) ** 2 + (b + c - 2) ** 2 + (d - 1) ** 2 + (e - 1) ** 2, 1859 / 349,
         {"eq": lambda a, b, c, d, e: [a + 3 * b, c + d - 2 * e, b - e]}),
    56: ([1, 1, 1, 0.50974, 0.50974, 0.50974, 0.98511], lambda a, b, c, *_: -a * b * c, -3.456,
         {"eq": lambda a, b, c, d, e, f, g: [a - 4.2 * sin(d) ** 2, b - 4.2 * sin(e) ** 2, c - 4.2 * sin(f) ** 2,
                                             a + 2 * b + 2 * c - 7.2 * sin(g) ** 2]}),
    60: ([2] * 3, lambda a, b, c: (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 4, 0.03256820025,
         {"eq": lambda a, b, c: [a * (1 + b**2) + c**4 - 4 - 3 * R2], "low": -10, "high": 10}),
    61: ([0] * 3, lambda a, b, c: 4 * a**2 + 2 * b**2 + 2 * c**2 - 33 * a + 16 * b - 24 * c, -143.6461422,
         {"eq": lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11]}),
    62: ([0.7, 0.2, 0.1], lambda a, b, c: -32.174 * (255 * log((a + b + c + 0.03) / (0.09 * a + b + c + 0.03))
         + 280 * log((b + c + 0.03) / (0.07 * b + c + 0.03)) + 290 * log((c + 0.03) / (0.13 * c + 0.03))),
         -26272.51448, {"eq": lambda a, b, c: [a + b + c - 1], "low": 0, "high": 1}),
    63: ([2] * 3, lambda a, b, c: 1000 - a**2 - 2 * b**2 - c**2 - a * b - a * c, 961.7151721,
         {"eq": lambda a, b, c: [8 * a + 14 * b + 7 * c - 56, a**2 + b**2 + c**2 - 25], "low": 0}),
    64: ([1] * 3, lambda a, b, c: 5 * a + 50000 / a + 20 * b + 72000 / b + 10 * c + 144000 / c, 6299.842428,
         {"ge": lambda a, b, c: [1 - 4 / a - 32 / b - 120 / c], "low": 1e-5}),
    65: ([-5, 5, 0], lambda a, b, c: (a - b) ** 2 + (a + b - 10) ** 2 / 9 + (c - 5) ** 2, 0.9535288567,
         {"ge": lambda a, b, c: [48 - a**2 - b**2 - c**2], "low": [-4.5, -4.5, -5], "high": [4.5, 4.5, 5]}),
    66: ([0, 1.05, 2.9], lambda a, b, c: 0.2 * c - 0.8 * a, 0.5181632741,
         {"ge": lambda a, b, c: [b - exp(a), c - exp(b)], "low": 0, "high": [100, 100, 10]}),
    71: ([1, 5, 5, 1], lambda a, b, c, d: a * d * (a + b + c) + c, 17.0140173,
         {"eq": lambda *u: [sum(x**2 for x in u) - 40], "ge": lambda a, b, c, d: [a * b * c * d - 25],
          "low": 1, "high": 5}),
    72: ([1] * 4, lambda *u: 1 + sum(u), 727.67936,
         {"ge": lambda a, b, c, d: [0.0401 - 4 / a - 2.25 / b - 1 / c - 0.25 / d,
                                    0.010085 - 0.16 / a - 0.36 / b - 0.64 / c - 0.64 / d],
          "low": 0.001, "high": [4e5, 3e5, 2e5, 1e5]}),
    73: ([1] * 4, lambda a, b, c, d: 24.55 * a + 26.75 * b + 39 * c + 40.5 * d, 29.894378,
         {"eq": lambda *u: [sum(u) - 1], "low": 0,
          "ge": lambda a, b, c, d: [2.3 * a + 5.6 * b + 11.1 * c + 1.3 * d - 5, 12 * a + 11.9 * b + 41.8 * c + 52.1 * d
                                    - 21 - 1.645 * sqrt(0.28 * a**2 + 0.19 * b**2 + 20.5 * c**2 + 0.62 * d**2)]}),
    74: ([0] * 4, lambda a, b, c, d: 3 * a + 1e-6 * a**3 + 2 * b + 2e-6 / 3 * b**3, 5126.4981,
         {"eq": lambda a, b, c, d: [1000 * (sin(-c - 0.25) + sin(-d - 0.25)) + 894.8 - a,
                                    1000 * (sin(c - 0.25) + sin(c - d - 0.25)) + 894.8 - b,
                                    1000 * (sin(d - 0.25) + sin(d - c - 0.25)) + 1294.8],
          "ge": lambda a, b, c, d: [d - c + 0.55, c - d + 0.55],
          "low": [0, 0, -0.55, -0.55], "high": [1200, 1200, 0.55, 0.55]}),
    77: ([2] * 5, hs77, 0.24150513,
         {"eq": lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 2 * R2, b + c**4 * d**2 - 8 - R2]}),
    78: ([-2, 1.5, 2, -1, -1], lambda a, b, c, d, e: a * b * c * d * e, -2.91970041,
         {"eq": lambda a, b, c, d, e: [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b * c - 5 * d * e, a**3 + b**3 + 1]}),
    79: ([2] * 5, lambda a, b, c, d, e: (a - 1) ** 2 + (a - b) ** 2 + (b - c) ** 2 + (c - d) ** 4 + (d - e) ** 4,
         0.0787768209,
         {"eq": lambda a, b, c, d, e: [a + b**2 + c**3 - 2 - 3 * R2, b - c**2 + d + 2 - 2 * R2, a * e - 2]}),
    80: ([-2, 2, 2, -1, -1], lambda a, b, c, d, e: exp(a * b * c * d * e), 0.0539498478,
         {"eq": lambda a, b, c, d, e: [a**2 + b**2 + c**2 + d**2 + e**2 - 10, b * c - 5 * d * e, a**3 + b**3 + 1],
          "low": [-2.3, -2.3, -3.2, -3.2, -3.2], "high": [2.3, 2.3, 3.2, 3.2, 3.2]}),
    100: ([1, 2, 0, 4, 0, 1, 1], lambda a, b, c, d, e, f, g: (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4
          + 3 * (d - 11) ** 2 + 10 * e**6 + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g, 680.6300573,
          {"ge": lambda a, b, c, d, e, f, g: [127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
                                              282 - 7 * a - 3 * b - 10 * c**2 - d + e,
                                              196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
                                              -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g]}),
    106: ([5000, 5000, 5000, 200, 350, 150, 225, 425], lambda a, b, c, *_: a + b + c, 7049.248021,
          {"ge": lambda a, b, c, d, e, f, g, h: [1 - 0.0025 * (d + f), 1 - 0.0025 * (e + g - d), 1 - 0.01 * (h - e),
                                                 a * f - 833.33252 * d - 100 * a + 83333.333,
                                                 b * g - 1250 * e - b * d + 1250 * d,
                                                 c * h - 1250000 - c * e + 2500 * e],
           "low": [100, 1000, 1000, 10, 10, 10, 10, 10], "high": [1e4] * 3 + [1e3] * 5}),
    108: ([1] * 9, lambda a, b, c, d, e, f, g, h, i: -(a * d - b * c + c * i - e * i + e * h - f * g) / 2, -0.8660254,
          {"ge": lambda a, b, c, d, e, f, g, h, i: [
              1 - c**2 - d**2, 1 - i**2, 1 - e**2 - f**2, 1 - a**2 - (b - i) ** 2, 1 - (a - e) ** 2 - (b - f) ** 2,
              1 - (a - g) ** 2 - (b - h) ** 2, 1 - (c - e) ** 2 - (d - f) ** 2, 1 - (c - g) ** 2 - (d - h) ** 2,
              1 - g**2 - (h - i) ** 2, a * d - b * c, c * i, -e * i, e * h - f * g], "low": [-inf] * 8 + [0]}),
    110: ([9] * 10, lambda *u: sum(log(x - 2) ** 2 + log(10 - x) ** 2 for x in u) - exp(sum(map(log, u)) / 5),
          -45.77846971, {"low": 2.001, "high": 9.999}),
    111: ([-2.3] * 10, lambda *u: hs111(*map(exp, u)), -47.76109086,
          {"eq": lambda *u: balances(*map(exp, u)), "low": -100, "high": 100}),
    112: ([0.1] * 10, hs111, -47.76109086, {"eq": balances, "low": 1e-6}),
}
# fmt: on


class Problem(nodes.DeclarativeNode):
    def __init__(self, function, eq=lambda *_: [], ge=lambda *_: [], low=None, high=None, solver=None):
        super().__init__(solver=solver, on_failure="mask")
        self.function, self.eq, self.ge, self.low, self.high = function, eq, ge, low, high

    def objective(self, x, u):
        return self.function(*ks.ops.unstack(u))

    def equalities(self, x, u):
        return self.eq(*ks.ops.unstack(u))

    def inequalities(self, x, u):
        return [-value for value in self.ge(*ks.ops.unstack(u))]

    def bounds(self, x):
        return self.low, self.high

    def start(self, x):
        return x


def slsqp(start, function, eq=None, ge=None, low=-inf, high=inf):
    kinds = [{"type": kind, "fun": lambda u, f=f: stack(f(*u))} for kind, f in (("eq", eq), ("ineq", ge)) if f]
    bounds = optimize.Bounds(*np.broadcast_arrays(low, high, start)[:2])
    with warnings.catch_warnings(action="ignore"):
        return optimize.minimize(
            lambda u: function(*u), start, bounds=bounds, constraints=kinds, method="SLSQP", tol=1e-12
        ).fun


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, default=list(PROBLEMS))
    parser.add_argument("--backend")
    parser.add_argument("--solver")
    chosen = parser.parse_args()
    ks.use_backend(chosen.backend)
    print("| Problem | Status | Objective | Optimal | SLSQP | Seconds |\n|---|---|---|---|---|---|")
    reached = 0
    for number in chosen.numbers:
        start, function, optimal, constraints = PROBLEMS[number]
        began, solution = time.perf_counter(), Problem(function, **constraints, solver=chosen.solver).solve(start)
        seconds, value = time.perf_counter() - began, function(*solution.value) if solution.ok else np.nan
        good = abs(value - optimal) <= 1e-7 * max(abs(optimal), 1)
        reached += good
        cells = (
            f"{value:.9g}{'' if good else ' (differs)'} | {optimal:.9g} | {slsqp(start, function, **constraints):.9g}"
        )
        print(f"| {number} | {solution.status} | {cells} | {seconds:.2f} |", flush=True)
    print(f"\n{reached} of {len(chosen.numbers)} reached the optimal value.")
