"""Meets rate constraints with thresholds on the scores of a model that Karush's loop does not train."""
