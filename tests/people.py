"""A generated table with every kind of column, in which one group is harder to classify."""

import numpy as np
import pandas as pd

FAIR = "recall(by='sex') >= recall() - 0.02"


def people(rows=1500, seed=0):
    random = np.random.default_rng(seed)
    sex, job = random.choice(["Female", "Male"], rows), random.choice(["clerk", "smith", "pilot"], rows)
    skill = random.normal(size=rows)
    logit = 2.5 * skill + (job == "pilot") - 0.5
    frame = pd.DataFrame(
        {
            "id": [f"{seed}{row:06}" for row in range(rows)],
            "sex": sex,
            "job": job,
            "test": (skill - 0.8 * (sex == "Female")).round(3),
            "height": np.where(
                random.random(rows) < 0.1, np.nan, random.normal(163 + 14 * (sex == "Male"), 6).round(1)
            ),
            "zip": random.choice(["00501", "01234", "99950"], rows),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900, rows), "D"),
            "hired": np.where(random.logistic(size=rows) < logit, "yes", "no"),
        }
    )
    frame["id"] = "u" + frame["id"]
    return frame


def recall_gaps(frame, decisions):
    """How far each group's recall is below the overall one, counted without Karush."""
    found = pd.Series(np.asarray(decisions) == "yes")[frame["hired"].to_numpy() == "yes"]
    return found.mean() - found.groupby(frame["sex"].to_numpy()[found.index]).mean()
