"""The logger "ptxwheel", for the code that a cached start runs, which should not have to import `logging`."""

import sys
from typing import Any


class _Logger:
    """Until something has imported `logging`, no handler exists that would take less than a warning."""

    def debug(self, *message: Any, **options: Any) -> None:
        if "logging" in sys.modules:
            _logger().debug(*message, stacklevel=2, **options)

    def info(self, *message: Any, **options: Any) -> None:
        if "logging" in sys.modules:
            _logger().info(*message, stacklevel=2, **options)

    def warning(self, *message: Any, **options: Any) -> None:
        _logger().warning(*message, stacklevel=2, **options)

    def error(self, *message: Any, **options: Any) -> None:
        _logger().error(*message, stacklevel=2, **options)


def _logger() -> Any:
    import logging

    return logging.getLogger("ptxwheel")


log = _Logger()
