"""One self-contained HTML page about a model or an audit, for a reader who made neither. It gives away no row."""

from karush.report.audit import AuditAssessment, audit_report
from karush.report.classifier.assessment import ClassifierAssessment
from karush.report.density.assessment import DensityAssessment, DIGLMAssessment
from karush.report.groups import group_rates
from karush.report.model_facts import ModelFacts, fit_origin
from karush.report.page import Assessment, Report

__all__ = [
    "Assessment",
    "AuditAssessment",
    "ClassifierAssessment",
    "DIGLMAssessment",
    "DensityAssessment",
    "ModelFacts",
    "Report",
    "audit_report",
    "fit_origin",
    "group_rates",
]
