"""The DIGLM of the estimators, whose latent code has extra coordinates that are learnt for prediction."""
