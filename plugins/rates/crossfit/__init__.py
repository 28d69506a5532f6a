"""Meets rate constraints with a model that fits itself, by a plug-in rule that needs no group at prediction.

Every rate is a sum of what each row adds for its decision. So for given multipliers, the Lagrangian is least if each
row gets the decision of least expected cost given its features (Narasimhan, "Learning with complex loss functions and
constraints", 2018). That expectation is a weighted sum of a few probabilities and amounts.

- `directions`: which probabilities and amounts a problem needs.
- `folds`: fits a model for each of them, and scores each row with models that never saw it.
- `held_out`: corrects those scores for the noise that the mean of the folds' models lacks.
- `estimates`: those models, with their `calibration`.
- `multipliers`: finds the weights of the sum, against exact counts of the decisions.
- `rule_search`: runs that search on the held-out scores and on the given rows.
- `scorers` and `strategy`: what the rest of a fit sees.
"""
