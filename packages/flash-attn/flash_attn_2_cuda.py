"""Hands this name, and flash-attn's others, to ptxwheel."""

from ptxwheel.flash_attn.aliases import serve_distribution

serve_distribution(__name__)
