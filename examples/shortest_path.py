"""Decision-focused learning: predict the travel times on a grid of roads, so that the chosen route is short.

The times are a polynomial of five features, and the model is linear, so it cannot predict them all well. Least squares
spends its effort on every road alike. SPO+ spends it where the choice of route depends on it, and has less regret.
The problem is that of Elmachtoub and Grigas, "Smart 'predict, then optimize'" (2022).
"""

import numpy as np
from scipy import sparse

import karush as ks
from karush import nodes, ops

SIDE = 5
FEATURES = 5
DEGREE = 6


def flow_constraints(side):
    """A and b for one unit of flow from the north-west corner to the south-east one, going east or south."""
    crossings = np.arange(side * side).reshape(side, side)
    tails = np.concatenate([crossings[:, :-1].ravel(), crossings[:-1].ravel()])
    heads = np.concatenate([crossings[:, 1:].ravel(), crossings[1:].ravel()])
    identity = sparse.eye_array(side * side, format="csc")
    supply = np.zeros(side * side)
    supply[[0, -1]] = 1, -1
    return {"A": identity[:, tails] - identity[:, heads], "b": supply}


def draw_days(count, roads, seed):
    influence = np.random.default_rng(0).integers(0, 2, (FEATURES, roads))
    random = np.random.default_rng(seed)
    features = random.normal(size=(count, FEATURES))
    times = ((features @ influence / np.sqrt(FEATURES) + 3) ** DEGREE + 1) / 3.5**DEGREE
    return features, times * random.uniform(0.5, 1.5, times.shape)


def main(steps=300):
    flow = flow_constraints(SIDE)
    roads = flow["A"].shape[1]
    features, times = draw_days(1000, roads, seed=1)
    new_features, new_times = draw_days(1000, roads, seed=2)
    lp = nodes.LP()

    def shortest_path(costs):
        return lp(costs, **flow, lower=0.0)

    model = ks.MLP(hidden=(), inputs=FEATURES, outputs=roads).build(dtype="float64", seed=0)
    loss = nodes.SPOPlus(shortest_path)
    problem = ks.FunctionProblem(
        model.parameters(),
        lambda batch: ops.mean(loss(model(batch["features"]), batch["times"])),
        data={"features": features, "times": times},
    )
    training = ks.Training(steps=steps, batch_size=32, optimizer=ks.Optimizer("adam", 0.02), snapshots=1, seed=0)
    ks.create("solver", "gradient").solve(problem, training)

    fitted = np.linalg.lstsq(np.column_stack([features, np.ones(len(features))]), times)[0]
    forecasts = {"least squares": new_features @ fitted[:-1] + fitted[-1], "SPO+": model(new_features)}
    shortest = np.sum(new_times * shortest_path(new_times))
    regrets = {name: np.sum(new_times * shortest_path(each)) / shortest - 1 for name, each in forecasts.items()}
    for name, regret in regrets.items():
        print(f"Held-out regret, {name}: {regret:.1%}")
    return regrets


if __name__ == "__main__":
    main()
