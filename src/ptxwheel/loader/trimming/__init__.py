"""Takes out of a module's PTX what cannot run, because an assembler's time goes by the size of its input.

What is removed leaves its empty lines behind, so line numbers in messages still refer to the shipped PTX.
PTX in a form that this package does not fully understand is left as it is.
"""

from ptxwheel.loader.trimming.branches import without_dead_branches
from ptxwheel.loader.trimming.isolation import Isolator

__all__ = ["Isolator", "without_dead_branches"]
