"""One self-contained HTML page about a fitted model, for a reader who did not train it. It gives away no single row."""

from karush.report.classifier import ClassifierAssessment
from karush.report.density import DensityAssessment
from karush.report.groups import group_rates
from karush.report.page import Assessment, Report

__all__ = ["Assessment", "ClassifierAssessment", "DensityAssessment", "Report", "group_rates"]
