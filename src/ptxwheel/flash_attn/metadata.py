"""What `importlib.metadata` says about flash-attn once `install` has run."""

import re
from collections.abc import Sequence
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any


class StandIn(Distribution):
    """A distribution that exists only in memory."""

    def __init__(self, name: str, version: str, import_names: Sequence[str]) -> None:
        self._name = name
        self._files = {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: Provided by ptxwheel\n"
            ),
            "top_level.txt": "\n".join(import_names),
        }

    def is_named(self, name: str | None) -> bool:
        """None matches any name."""
        return name is None or re.sub(r"[-_.]+", "_", name).lower() == self._name

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path
