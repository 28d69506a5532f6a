"""Decision-focused learning: a newsvendor stocks four products from one limited shelf.

A linear model forecasts demand, and a QP turns the forecast into the nearest order that fits. A lost sale costs more
than a leftover, by a different factor for each product. Training the model through the QP, on the cost of its orders,
beats fitting it to demand and optimising afterwards, even if that adds each product's textbook safety stock.
"""

import numpy as np
from scipy import stats

import karush as ks
from karush import nodes, ops

SHORTAGE_COSTS = np.array([9.0, 4.0, 2.0, 1.0])
LEFTOVER_COST = 1.0
SHELF = 22.0
SENSITIVITY = np.random.default_rng(0).normal(size=(3, 4)) * 0.7


def draw_days(count, seed):
    random = np.random.default_rng(seed)
    features = random.uniform(-1.5, 1.5, (count, 3))
    noise = random.normal(size=(count, 4)) * np.exp(0.6 * features[:, :1])
    return features, np.maximum(5 + features @ SENSITIVITY + noise, 0)


def order(forecast):
    """The nearest order with u >= 0 and sum(u) <= SHELF."""
    return nodes.QP()(np.eye(4), -forecast, G=np.ones((1, 4)), h=np.array([SHELF]), lower=0.0)


def cost(stock, demand):
    shortage = ops.multiply(ops.relu(demand - stock), SHORTAGE_COSTS)
    leftover = LEFTOVER_COST * ops.relu(stock - demand)
    return ops.mean(ops.sum(shortage + leftover, -1))


def main(steps=300):
    features, demand = draw_days(2000, seed=1)
    new_features, new_demand = draw_days(5000, seed=2)

    design = np.column_stack([features, np.ones(len(features))])
    fitted = np.linalg.lstsq(design, demand)[0]
    forecast = new_features @ fitted[:-1] + fitted[-1]
    critical_fractile = SHORTAGE_COSTS / (SHORTAGE_COSTS + LEFTOVER_COST)
    safety = (demand - design @ fitted).std(axis=0) * stats.norm.ppf(critical_fractile)

    model = ks.MLP(hidden=(), inputs=3, outputs=4).build(dtype="float64")
    model.load_state({"weight0": fitted[:-1], "bias0": fitted[-1]})
    problem = ks.FunctionProblem(
        model.parameters(),
        lambda batch: cost(order(model(batch["features"])), batch["demand"]),
        data={"features": features, "demand": demand},
    )
    training = ks.Training(steps=steps, batch_size=256, optimizer=ks.Optimizer("adam", 0.02), snapshots=1, seed=0)
    ks.create("solver", "gradient").solve(problem, training)

    forecasts = {
        "predict, then optimise": forecast,
        "with safety stock": forecast + safety,
        "decision-focused": model(new_features),
    }
    costs = {name: float(cost(order(each), new_demand)) for name, each in forecasts.items()}
    for name, value in costs.items():
        print(f"Held-out cost a day, {name}: {value:.3f}")
    return costs


if __name__ == "__main__":
    main()
