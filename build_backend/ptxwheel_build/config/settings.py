"""Settings for one build: `-C` options, and the environment variables that they override."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ptxwheel.errors import TargetError
from ptxwheel.targets import Target, parse_targets
from ptxwheel_build.errors import BuildError, suggestion

ConfigSettings = Mapping[str, str | list[str]]

_VARIABLES = {
    "archs": "PTXWHEEL_ARCHS",
    "jobs": "PTXWHEEL_BUILD_JOBS",
    "build-cache": "PTXWHEEL_BUILD_CACHE",
    "max-size": "PTXWHEEL_MAX_SIZE",
}
_SETUPTOOLS_SETTINGS = {"build-option", "global-option", "editable-mode", "quiet", "verbose"}
_COMMON_MISTAKES = dict.fromkeys(["target", "targets", "architectures", "cuda-archs"], "archs") | {
    "cache-dir": "build-cache"
}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MOST_DEFAULT_JOBS = 16  # each compile may hold a few hundred megabytes


@dataclass(frozen=True)
class BuildSettings:
    archs: tuple[Target, ...] | None
    jobs: int
    build_cache: Path | None
    """None for the user's cache folder."""
    max_size: int | None
    for_setuptools: dict[str, str | list[str]]


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_JOBS)


def read_settings(config: ConfigSettings | None) -> BuildSettings:
    given: dict[str, tuple[str, list[str]]] = {
        name: (variable, [os.environ[variable]])
        for name, variable in _VARIABLES.items()
        if os.environ.get(variable, "").strip()
    }
    others = {}
    for key, value in (config or {}).items():
        if name := _our_name(key):
            given[name] = f"-C {key}", [str(item) for item in (value if isinstance(value, list) else [value])]
        else:
            others[key] = value

    archs = jobs = build_cache = max_size = None
    for name, (origin, values) in given.items():
        last = values[-1].strip() if values else ""
        try:
            if name == "archs":
                archs = parse_targets(values)
            elif name == "jobs":
                jobs = _parse_jobs(last)
            elif name == "build-cache":
                build_cache = Path(last).expanduser().absolute() if last else None
            else:
                max_size = parse_size(last)
        except (TargetError, ValueError) as error:
            raise BuildError(f"{origin}: {error}") from None
    return BuildSettings(archs, jobs or _default_jobs(), build_cache, max_size, others)


def parse_size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*([kmg]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f'{value!r} is not a size. Write bytes, or something like "3 MB" or "512 KiB".')
    return round(float(match[1]) * _UNITS[match[2] or ""])


def _our_name(key: str) -> str | None:
    """Front ends give the same settings to every package that they build, so foreign ones must pass."""
    plain = key.strip().lstrip("-").lower().replace("_", "-")
    name = re.sub(r"^ptxwheel[.-]", "", plain)
    if name in _VARIABLES:
        return name
    if name in _SETUPTOOLS_SETTINGS:
        return None
    if name != plain or name in _COMMON_MISTAKES or difflib.get_close_matches(name, _VARIABLES, cutoff=0.75):
        raise BuildError(
            f"-C {key}: unknown setting. {suggestion(_COMMON_MISTAKES.get(name, name), _VARIABLES)}"
        )
    return None


def _parse_jobs(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,3}", text):
        raise ValueError(f"{text!r} is not a number of jobs. Give a whole number from 1 to 9999.")
    return int(text)
