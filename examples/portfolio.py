"""Decision-focused learning of a long-only portfolio of 100 assets, whose risk has five factors.

The covariance D + F Fᵀ is dense, so the QP gets the exposures y = Fᵀu as further variables and stays sparse. Three
signals forecast each return, and only the first is of any use. Their weights are trained on the utility that the
portfolio then has.
"""

import numpy as np
from scipy import sparse

import karush as ks
from karush import nodes, ops

ASSETS = 100
FACTORS = 5
LOADINGS = 0.3 * np.random.default_rng(0).normal(size=(ASSETS, FACTORS))
VARIANCES = np.concatenate([np.full(ASSETS, 4.0), np.ones(FACTORS)])
CONSTRAINTS = {
    "A": sparse.block_array([[LOADINGS.T, -sparse.eye_array(FACTORS)], [np.ones((1, ASSETS)), None]]),
    "b": np.append(np.zeros(FACTORS), 1),
    "lower": np.concatenate([np.zeros(ASSETS), np.full(FACTORS, -np.inf)]),
}


def draw_months(count, seed):
    random = np.random.default_rng(seed)
    signals = random.normal(size=(count, ASSETS, 3))
    return signals, 0.2 * signals[..., 0] + random.normal(0, 0.3, (count, ASSETS))


def utility(forecasts, returns):
    """The mean return less half the variance, of the portfolios that are best for the forecasts."""
    q = ops.concat([-forecasts, ops.zeros_like(forecasts[:, :FACTORS])], 1)
    u = nodes.QP()(sparse.diags_array(VARIANCES), q, **CONSTRAINTS)
    return ops.mean(ops.sum(ops.multiply(u[:, :ASSETS], returns), 1) - ops.sum(ops.multiply(u**2, VARIANCES), 1) / 2)


def main(steps=100):
    signals, returns = draw_months(200, seed=1)
    new_signals, new_returns = draw_months(50, seed=2)
    model = ks.MLP(hidden=(), inputs=3, outputs=1).build(dtype="float64")
    model.load_state({"weight0": np.full((3, 1), 0.2), "bias0": np.zeros(1)})

    def forecast(signals):
        return ops.reshape(model(ops.reshape(signals, (-1, 3))), (-1, ASSETS))

    before = float(utility(forecast(new_signals), new_returns))
    problem = ks.FunctionProblem(
        model.parameters(),
        lambda batch: -utility(forecast(batch["signals"]), batch["returns"]),
        data={"signals": signals, "returns": returns},
    )
    training = ks.Training(steps=steps, batch_size=8, optimizer=ks.Optimizer("adam", 0.02), snapshots=1, seed=0)
    ks.create("solver", "gradient").solve(problem, training)
    after = float(utility(forecast(new_signals), new_returns))
    print(f"Held-out utility: {before:.3f} with equal trust in the signals, and {after:.3f} after training")
    return before, after


if __name__ == "__main__":
    main()
