"""Settings for one build: `-C` options, and the environment variables that they override."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ptxwheel.sizes import parse_size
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
_COMMON_MISTAKES = {
    **dict.fromkeys(["target", "targets", "architectures", "cuda-archs", "arch-list"], "archs"),
    **dict.fromkeys(["cache-dir", "build-cache-dir"], "build-cache"),
    "build-jobs": "jobs",
}
_LOADER_VARIABLES = ("PTXWHEEL_TARGET", "PTXWHEEL_CACHE_DIR")  # nearly a build's, and right as they are
_SWITCHES = ("0", "1", "off", "on", "no", "yes", "false", "true", "none")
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
    _refuse_misspelt_variables()
    given: dict[str, tuple[str, list[str]]] = {
        name: (variable, [os.environ[variable]])
        for name, variable in _VARIABLES.items()
        if os.environ.get(variable, "").strip()
    }
    others = {}
    chosen: dict[str, list[str]] = {}
    for key, value in (config or {}).items():
        if name := _our_name(key):
            chosen.setdefault(name, []).extend(map(str, value if isinstance(value, list) else [value]))
            given[name] = f"-C {key}", chosen[name]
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
                build_cache = _parse_folder(last) if last else None
            else:
                max_size = parse_size(last)
        except (ValueError, RuntimeError) as error:
            raise BuildError(f"{origin}: {error}") from None
    return BuildSettings(archs, jobs or _default_jobs(), build_cache, max_size, others)


def _our_name(key: str) -> str | None:
    """Front ends give the same settings to every package that they build, so foreign ones must pass."""
    plain = key.strip().lstrip("-").lower().replace("_", "-")
    name = re.sub(r"^(tool\.)?ptxwheel(-build\.|[.-])", "", plain)
    if name in _VARIABLES:
        return name
    if name in _SETUPTOOLS_SETTINGS:
        return None
    if (meant := _nearest(re.split(r"[\s:]", name)[0])) or name != plain:
        raise BuildError(f"-C {key}: unknown setting. {suggestion(meant or name, _VARIABLES)}")
    return None


def _nearest(name: str) -> str | None:
    close = difflib.get_close_matches(name, _VARIABLES, n=1, cutoff=0.75)
    return close[0] if close else _COMMON_MISTAKES.get(name)


def _refuse_misspelt_variables() -> None:
    for variable in sorted(os.environ.keys() - {*_VARIABLES.values(), *_LOADER_VARIABLES}):
        lead, _, name = variable.lower().replace("_", "-").partition("-")
        if lead != "ptxwheel" or not os.environ[variable].strip():
            continue
        meant = _nearest(name.removeprefix("build-")) or _nearest(name)
        if meant and _VARIABLES[meant] not in os.environ:
            raise BuildError(
                f"{variable}: unknown variable. Set {_VARIABLES[meant]} in its place, or unset it."
            )


def _parse_folder(text: str) -> Path:
    if text.lower() in _SWITCHES:
        raise ValueError(
            f"{text!r} is not a folder. The cache is always on; for a clean build, name an empty one."
        )
    return Path(text.strip('"')).expanduser().absolute()  # cmd's `set` keeps quotes


def _parse_jobs(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,3}", text):
        raise ValueError(f"{text!r} is not a number of jobs. Give a whole number from 1 to 9999.")
    return int(text)
