"""A DIGLM trained under a fairness constraint. It still samples and abstains."""

import numpy as np

import karush as ks
from karush import flows, rates

random = np.random.default_rng(0)
group = random.random(4000) < 0.5
x = random.normal(size=(4000, 2)) + np.outer(group, [0.7, 2.0])
y = (x[:, 0] + 0.5 * random.logistic(size=4000) > 0.5).astype(float)
train = slice(3000)
held_out = slice(3000, None)

problem = rates.RateProblem(
    minimize=rates.model_loss(),
    subject_to=[rates.positive_rate(by="group") >= rates.positive_rate() - 0.03],
)
diglm = ks.DIGLM(flows.SplineFlow(2, layers=2, hidden=(16,)))
classifier = rates.fit(diglm, problem, x[train], y[train], groups={"group": group[train]}, selector="best", steps=600)
print(classifier.verdict)

model = classifier.model.calibrate(x[held_out])
samples, labels = model.sample(2000, seed=0)
print("mean of the data:", x.mean(axis=0), "and of the samples:", samples.mean(axis=0))
print("outliers:", model.is_outlier(np.array([[0.0, 1.0], [9.0, -9.0]])))
