"""The peers' side of the rate benchmarks, each written as its documentation advises for speed."""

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
