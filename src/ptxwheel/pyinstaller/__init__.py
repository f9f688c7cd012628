"""PyInstaller's hooks, which add what a frozen program needs and no import statement shows."""

import os

__all__: list[str] = []


def hook_folders() -> list[str]:
    """PyInstaller calls this through an entry point."""
    return [os.path.dirname(__file__)]
