"""Plans: rules from leaf paths to shardings."""

from meshift.plan.plan import Plan

__all__ = ["Plan"]
