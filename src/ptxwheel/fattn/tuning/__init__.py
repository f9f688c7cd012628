"""Measures the planner's alternatives on the user's GPU. Nothing here runs during an attention call."""

from ptxwheel.fattn.tuning.contest import ShapeResult
from ptxwheel.fattn.tuning.search import Tuner

__all__ = ["ShapeResult", "Tuner"]
