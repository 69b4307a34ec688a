"""Why a JAX program is slow, by source line."""

from reroll.doctor.examination import examine
from reroll.doctor.finding import Finding
from reroll.doctor.report import Report

__all__ = ["Finding", "Report", "examine"]
