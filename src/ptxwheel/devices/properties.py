"""Pickles of `kernel.properties` from release 0.1.0 name this module."""

from ptxwheel.hardware import Device

__all__ = ["Device"]
