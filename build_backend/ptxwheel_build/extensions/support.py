"""What an extension needs besides its own files, judging by the headers that they include."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Support:
    requirements: tuple[str, ...] = ()
    """For the build's environment."""
    headers: tuple[str, ...] = ()
    """Distributions whose headers may be included."""
    include: tuple[Path, ...] = ()
    """Searched after the project's folders, and before NVIDIA's."""
    generated: Mapping[str, str] = field(default_factory=dict)
    """The texts of more headers by name, which are searched after `include`."""
    defines: Mapping[str, str] = field(default_factory=dict)
    """The project's own defines and -U options win."""
    sources: tuple[Path, ...] = ()
    """C++ files that are compiled with the extension's flags, and linked in."""
    imported: str = ""
    """A regular expression for the C functions that Python supplies at their first call."""
    hint: Callable[[str], str] = lambda output: ""
    """Advice to add to the output of a compile or a link that failed."""
