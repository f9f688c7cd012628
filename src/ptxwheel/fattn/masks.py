"""Pickles from 0.1.0 name `ptxwheel.fattn.masks.PreparedMask`."""

from ptxwheel.fattn.prepared_mask import PreparedMask

__all__ = ["PreparedMask"]
