"""`install` imports these modules by names that it computes."""

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = [*collect_submodules("ptxwheel.flash_attn"), "ptxwheel.flash_attn_interface"]
