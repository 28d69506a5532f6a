"""Selectors: rules that choose what a constrained fit returns.

A candidate is a model that the fit passed through, with its objective and its violation of each constraint. A selector
gives each a weight, and the fitted classifier follows a candidate with that probability.
"""
