"""The cubin cache. A fault here never fails a load and never serves wrong code."""

from ptxwheel.cache.entry import Entry
from ptxwheel.cache.settings import Settings
from ptxwheel.cache.slot import Slot

__all__ = ["Entry", "Settings", "Slot"]
