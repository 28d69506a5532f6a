"""The peers' side of the rate benchmarks, each written as its documentation advises for speed."""

import os

import numpy as np


def tfco_sandwich(x, y, steps, snapshots):
    """TFCO's V1 optimiser on raw variables in graph mode, then its shrinking. Returns max(FPR, FNR)."""
    import tensorflow as tf
    import tensorflow_constrained_optimization as tfco

    random = np.random.default_rng(0)
    with tf.Graph().as_default():
        shapes = (((1, 5), 1), ((5,), 1), ((5, 1), 5), ((1,), 5))
        w = [tf.Variable(random.uniform(-1, 1, shape) / fan**0.5, dtype=tf.float32) for shape, fan in shapes]
        scores = (tf.nn.relu(tf.constant(x, tf.float32) @ w[0] + w[1]) @ w[2] + w[3])[:, 0]
        context = tfco.rate_context(scores, tf.constant(y, tf.float32))
        worst = tfco.upper_bound([tfco.false_positive_rate(context), tfco.false_negative_rate(context)])
        problem = tfco.RateMinimizationProblem(worst)
        adam = tf.compat.v1.train.AdamOptimizer
        optimizer = tfco.ProxyLagrangianOptimizerV1(adam(0.005), problem.num_constraints, adam(0.01))
        train = optimizer.minimize(
            problem, var_list=[*w, *problem.trainable_variables, *optimizer.trainable_variables()]
        )
        watched = [problem.objective(), problem.constraints(), scores]
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            step, kept = session.make_callable(train), []
            for index in range(1, steps + 1):
                step()
                if index % (steps // snapshots) == 0:
                    kept.append(session.run(watched))
    objectives, violations, all_scores = map(np.array, zip(*kept, strict=True))
    chance = tfco.find_best_candidate_distribution(objectives, violations) @ (all_scores > 0)
    return max(chance[~y].mean(), 1 - chance[y].mean())


def cooper_steps(model, x, y, group, count, slack):
    """A function that takes Cooper steps under recall(group) >= recall - slack, and returns the training error."""
    import cooper
    import torch

    device = next(model.parameters()).device
    x, y, group = (torch.tensor(each, device=device) for each in (x, y.astype(np.float32), group))
    members = torch.nn.functional.one_hot(group, count).T * y
    contrast = y / y.sum() - members / members.sum(1, keepdim=True)

    class Problem(cooper.ConstrainedMinimizationProblem):
        def __init__(self):
            super().__init__()
            self.recalls = cooper.Constraint(
                multiplier=cooper.multipliers.DenseMultiplier(num_constraints=count, device=device),
                constraint_type=cooper.ConstraintType.INEQUALITY,
                formulation_type=cooper.formulations.Lagrangian,
            )

        def compute_cmp_state(self):
            scores = model(x)[:, 0]
            state = cooper.ConstraintState(
                violation=contrast @ torch.sigmoid(scores) - slack,
                strict_violation=contrast @ (scores.detach() > 0).float() - slack,
            )
            loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, y)
            return cooper.CMPState(loss=loss, observed_constraints={self.recalls: state})

    problem = Problem()
    optimizer = cooper.optim.SimultaneousOptimizer(
        cmp=problem,
        primal_optimizers=torch.optim.Adam(model.parameters(), 0.01, fused=True),
        dual_optimizers=torch.optim.SGD(problem.dual_parameters(), 0.01, maximize=True),
    )

    def run(steps):
        for _ in range(steps):
            optimizer.roll()
        decided = (model(x)[:, 0] > 0).float()
        return float((decided != y).float().mean()), float((contrast @ decided).max() - slack)

    return run


def fairlearn_adult(train):
    """ExponentiatedGradient on a logistic regression. Returns the chance of a positive decision as a function.

    Fairlearn's groups cannot overlap, so it bounds the recall of each sex among Black rows and among the rest.
    """
    from fairlearn.reductions import ExponentiatedGradient, TruePositiveRateParity
    from sklearn.linear_model import LogisticRegression

    groups = train.groups["sex"].astype(str) + (train.groups["race"] == "Black").astype(str)
    reduction = ExponentiatedGradient(LogisticRegression(max_iter=200), TruePositiveRateParity(difference_bound=0.05))
    reduction.fit(train.x, train.y.astype(int), sensitive_features=groups)
    return lambda x: reduction._pmf_predict(x)[:, 1]


def _lightgbm():
    from lightgbm import LGBMClassifier

    # Its default is all cores, whatever the other side may use.
    return LGBMClassifier(n_estimators=150, num_leaves=15, n_jobs=int(os.environ["OMP_NUM_THREADS"]), verbose=-1)


def _blind_features(frame, group):
    """A function from any frame with these columns to their numbers, without the group."""
    import pandas as pd

    columns = pd.get_dummies(frame.drop(columns=group)).columns
    return lambda rows: pd.get_dummies(rows.drop(columns=group)).reindex(columns=columns, fill_value=0).to_numpy(float)


def fairlearn_parity(frame, y, group, gap):
    """The reduction on LightGBM. Its bound is on the distance to the overall rate, so it gets the same gap's share."""
    from fairlearn.reductions import DemographicParity, ExponentiatedGradient

    encode = _blind_features(frame, group)
    bound = gap * frame[group].value_counts(normalize=True).max()
    reduction = ExponentiatedGradient(_lightgbm(), DemographicParity(difference_bound=bound))
    reduction.fit(encode(frame), y, sensitive_features=frame[group])
    return lambda rows: reduction.predict(encode(rows), random_state=0)


def oxonfair_parity(frame, y, group, gap):
    """LightGBM for the label and for the group on 70% of the rows, and OxonFair's search on the rest."""
    from oxonfair import DataDict, FairPredictor, group_metrics
    from sklearn.model_selection import train_test_split

    encode = _blind_features(frame, group)
    is_member = (frame[group] == frame[group].iloc[0]).to_numpy(int)
    x, x_held, y, y_held, is_member, is_member_held = train_test_split(
        encode(frame), np.asarray(y), is_member, test_size=0.3, random_state=0
    )
    predictor = FairPredictor(
        _lightgbm().fit(x, y), DataDict(y_held, x_held, is_member_held), inferred_groups=_lightgbm().fit(x, is_member)
    )
    predictor.fit(group_metrics.accuracy, group_metrics.demographic_parity, gap)
    return lambda rows: predictor.predict({"data": encode(rows)})


def umbrella(frame, y, group, floor, confidence):
    """The Neyman-Pearson umbrella: LightGBM on 60% of the rows, and an order statistic of the other positives."""
    from scipy import stats
    from sklearn.model_selection import train_test_split

    encode = _blind_features(frame, group)
    x, x_held, y, y_held = train_test_split(encode(frame), np.asarray(y), test_size=0.4, random_state=0)
    model = _lightgbm().fit(x, y)
    scores = np.sort(model.predict_proba(x_held[y_held == 1])[:, 1])
    misses = np.flatnonzero(stats.binom.cdf(np.arange(len(scores)), len(scores), 1 - floor) <= 1 - confidence)[-1]
    return lambda rows: model.predict_proba(encode(rows))[:, 1] >= scores[misses]


def cross_validated_threshold(frame, y, group, floor, assurance):
    """LightGBM on all rows, with a threshold from five folds that leaves the recall the margin for `assurance`."""
    from scipy import stats
    from sklearn.model_selection import cross_val_predict

    encode = _blind_features(frame, group)
    x = encode(frame)
    scores = cross_val_predict(_lightgbm(), x, y, cv=5, method="predict_proba")[np.asarray(y) == 1, 1]
    margin = stats.norm.ppf(assurance) * np.sqrt(floor * (1 - floor) / len(scores))
    threshold = np.quantile(scores, 1 - floor - margin, method="lower")
    model = _lightgbm().fit(x, y)
    return lambda rows: model.predict_proba(encode(rows))[:, 1] >= threshold


def plain_lightgbm(frame, y, group):
    encode = _blind_features(frame, group)
    model = _lightgbm().fit(encode(frame), y)
    return lambda rows: model.predict(encode(rows))
