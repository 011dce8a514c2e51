"""Looking after a database: the sweeper repairs it, and the doctor says what is wrong with it."""

from fanout_core.upkeep.doctor import Finding, Level, diagnose
from fanout_core.upkeep.report import Report
from fanout_core.upkeep.sweeper import STUCK_AFTER, sweep

__all__ = ["STUCK_AFTER", "Finding", "Level", "Report", "diagnose", "sweep"]
