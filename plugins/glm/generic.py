from karush.toolkit.families import fit_family_parameters, initial_predictor, prediction_interval, randomised_ranks

start, fit_parameters, interval, ranks = (  # ALIAS
    initial_predictor,
    fit_family_parameters,
    prediction_interval,
    randomised_ranks,
)
