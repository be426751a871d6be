"""The autotuner: searches the auto-scheduler's tunable decisions, and times the candidates."""

from cinnpy.tuning.tuner import tune

__all__ = ["tune"]
