"""One self-contained HTML page about a fitted model, for a reader who did not train it."""

from karush.report.classifier import ClassifierAssessment, group_rates
from karush.report.density import DensityAssessment
from karush.report.page import Assessment, Report

__all__ = ["Assessment", "ClassifierAssessment", "DensityAssessment", "Report", "group_rates"]
