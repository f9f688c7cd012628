"""Settings for one build: `-C` options, and the environment variables that they override."""

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ptxwheel import environment
from ptxwheel.targets import Target
from ptxwheel_build.errors import BuildError, suggestion

ConfigSettings = Mapping[str, str | list[str]]

_VARIABLES: dict[str, environment.Variable[Any]] = {
    "archs": environment.ARCHS,
    "jobs": environment.BUILD_JOBS,
    "build-cache": environment.BUILD_CACHE,
    "max-size": environment.MAX_SIZE,
    "spill-report": environment.SPILL_REPORT,
}
_SETUPTOOLS_SETTINGS = {"build-option", "global-option", "editable-mode", "quiet", "verbose"}
_COMMON_MISTAKES = {
    **dict.fromkeys(["target", "targets", "architectures", "cuda-archs", "arch-list"], "archs"),
    **dict.fromkeys(["cache-dir", "build-cache-dir"], "build-cache"),
    "build-jobs": "jobs",
}
_LOADER_VARIABLES = (environment.TARGET, environment.CACHE_DIR)  # nearly a build's, and right as they are
_MOST_DEFAULT_JOBS = 16  # each compile may hold a few hundred megabytes


@dataclass(frozen=True)
class BuildSettings:
    archs: tuple[Target, ...] | None
    jobs: int
    build_cache: Path | None
    """None for the user's cache folder."""
    max_size: int | None
    spill_report: bool | None
    for_setuptools: dict[str, str | list[str]]


def _default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_DEFAULT_JOBS)


def read_settings(config: ConfigSettings | None) -> BuildSettings:
    _refuse_misspelt_variables()
    given = {name: (each.name, [each.text()]) for name, each in _VARIABLES.items() if each.text()}
    others = {}
    chosen: dict[str, list[str]] = {}
    for key, value in (config or {}).items():
        if name := _our_name(key):
            chosen.setdefault(name, []).extend(map(str, value if isinstance(value, list) else [value]))
            given[name] = f"-C {key}", chosen[name]
        else:
            others[key] = value

    ours = {name: _parsed(name, *each) for name, each in given.items()}
    return BuildSettings(
        archs=ours.get("archs"),
        jobs=ours.get("jobs") or _default_jobs(),
        build_cache=ours.get("build-cache"),
        max_size=ours.get("max-size"),
        spill_report=ours.get("spill-report"),
        for_setuptools=others,
    )


def _parsed(name: str, origin: str, values: list[str]) -> Any:
    """Targets add up where `-C` is repeated. Of any other setting, the last counts."""
    text = " ".join(values) if name == "archs" else "".join(values[-1:]).strip()
    try:
        return _VARIABLES[name].parse(text) if text or name != "build-cache" else None
    except ValueError as error:
        raise BuildError(f"{origin}: {error}") from None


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
    present = environment.everything()
    for variable in sorted(
        present.keys() - {each.name for each in (*_VARIABLES.values(), *_LOADER_VARIABLES)}
    ):
        lead, _, name = variable.lower().replace("_", "-").partition("-")
        if lead != "ptxwheel" or not present[variable].strip():
            continue
        meant = _nearest(name.removeprefix("build-")) or _nearest(name)
        if meant and (right := _VARIABLES[meant].name) not in present:
            raise BuildError(f"{variable}: unknown variable. Set {right} in its place, or unset it.")
