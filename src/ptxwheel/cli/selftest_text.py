"""The self-test's report, for people."""

from typing import Any

from ptxwheel.cli.report import counted, table
from ptxwheel.selftest.supervisor import GOOD_OUTCOMES

_SHOWN_LOG_LINES = 8


def render(data: dict[str, Any], verbose: bool) -> str:
    families = data["families"]
    header = ("family", "result", "target", "checks", "error / allowed", "first load", "cached load")
    sections = [_heading(data), table(header, map(_row, families))]
    if verbose:
        rows = [
            (family["family"], load["module"], load["origin"], load["assembler"], _total_time([load]))
            for family in families
            for load in family["first_loads"] + family["cached_loads"]
        ]
        sections.append(table(("family", "module", "origin", "assembler", "load"), rows))
    sections += filter(None, map(_remarks, families))
    return "\n\n".join([*sections, _verdict(data)])


def _heading(data: dict[str, Any]) -> str:
    device = data["device"]
    lines = [f"ptxwheel {data['ptxwheel']}, Python {data['python']}, {data['platform']}"]
    if device["driver"]:
        capability = f"compute capability {device['arch']}, driver for CUDA {device['driver']}"
        return "\n".join([*lines, f"GPU {device['id']}: {device['name']}, {capability}"])
    if device["no_gpu"]:
        lines.append(f"There is no GPU: {device['no_gpu']}.")
    lines.append(
        f"On the CPU device, acting as {device['arch']}. It runs the wheel's PTX, but it is not hardware."
    )
    return "\n".join(lines)


def _row(family: dict[str, Any]) -> tuple[str, ...]:
    ran = [check for check in family["checks"] if check["outcome"] != "skipped"]
    shares = [check["error_share"] for check in ran if check["outcome"] == "passed"]
    return (
        family["family"],
        family["outcome"] if family["outcome"] in GOOD_OUTCOMES else family["outcome"].upper(),
        ", ".join(dict.fromkeys(check["target"] for check in ran if "target" in check)) or "-",
        f"{len(shares)} of {len(ran)}" if ran else "-",
        f"{max(shares):.2f}" if family["outcome"] == "passed" else "-",
        _total_time(family["first_loads"]),
        _total_time(family["cached_loads"]),
    )


def _total_time(loads: list[dict[str, Any]]) -> str:
    return f"{1e3 * sum(load['seconds'] for load in loads):,.0f} ms" if loads else "-"


def _remarks(family: dict[str, Any]) -> str:
    """What failed or was skipped, and the end of the log where the message alone says little."""
    name, checks = family["family"], family["checks"]
    if family["outcome"] == "skipped":
        return f"{name} was skipped: {checks[0]['message']}."
    lines = []
    for check in checks:
        if check["outcome"] != "passed":
            cached = "from the cache" if family["from_cache"] and check["outcome"] != "skipped" else None
            subject = ", ".join(filter(None, (name, check["dtype"], check["name"], cached)))
            lines.append(f"{subject}: {check['outcome']}. {check['message']}")
    if family["outcome"] in ("crashed", "hung"):
        lines += [f"    {line}" for line in _excerpt(family["log"])]
    return "\n".join(lines)


def _excerpt(log: str) -> list[str]:
    """The innermost frames of the main thread's stack, which faulthandler prints last, or the log's end."""
    _, found, frames = log.rpartition("(most recent call first):\n")
    lines = frames.splitlines()
    return lines[:_SHOWN_LOG_LINES] if found else lines[-_SHOWN_LOG_LINES:]


def _verdict(data: dict[str, Any]) -> str:
    outcomes = [family["outcome"] for family in data["families"]]
    if failed := sum(outcome not in GOOD_OUTCOMES for outcome in outcomes):
        return (
            f"{counted(failed, 'family', 'families')} failed. `ptxwheel selftest --json` makes a bug report."
        )
    if not data["ok"]:
        return "Nothing was checked."
    where = "the CPU device" if not data["device"]["driver"] else "the GPU"
    return f"{counted(outcomes.count('passed'), 'family', 'families')} passed on {where}."
