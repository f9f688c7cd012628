"""Runs `ptxas` to find the oldest `.version` that PTX can state, and the resources that it uses."""

import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle import packing
from ptxwheel.ptx.constants import put_constants
from ptxwheel.ptx.cuts import ANALYSIS, Choices
from ptxwheel.targets import PTX_RELEASES, Target, Version, first_ptx_version
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.names import demangled
from ptxwheel_build.compile.outlines import cached_outline
from ptxwheel_build.compile.ptx import Body
from ptxwheel_build.compile.toolchain import INSTALL_ADVICE, Toolchain
from ptxwheel_build.errors import BuildError

# CUDA 9's version. Every supported driver reads it, and some instructions meant other things before it.
_OLDEST_VERSION = (6, 0)
_MOST_ERROR_LINES = 12


class Usage(NamedTuple):
    registers: int
    spill_bytes: int
    shared_bytes: int


class Assembly(NamedTuple):
    usage: dict[str, Usage]
    """By symbol."""
    warnings: list[str]


@dataclass(frozen=True)
class PtxasCheck:
    toolchain: Toolchain
    cache: BuildCache
    body: Body
    options: Sequence[str]

    def floors(self, targets: Sequence[Target], constants: Mapping[str, int]) -> dict[Target, Version]:
        """For each target, the oldest `.version` under which the body passes the assembler's quick check."""
        # What both the oldest and the newest plain target take, those between them take too.
        plain = [target for target in targets if not target.suffix]
        between = [target for target in targets if plain and plain[0] < target < plain[-1]]
        floors = {}
        needed = _OLDEST_VERSION
        for target in targets:
            # A `.ptx` source may be older than the target, or newer than this assembler.
            newest = max(self.body.stamped_version, first_ptx_version(target), _OLDEST_VERSION)
            newest = min(newest, self.toolchain.newest_ptx_version)
            version = min(max(needed, first_ptx_version(target)), newest)
            if between and target == between[0]:
                last = min(max(needed, first_ptx_version(plain[-1])), self.toolchain.newest_ptx_version)
                between = between if self._run(last, plain[-1], constants, plain[-1].compute)[0] else []
            while target not in between:
                passed, log = self._run(version, target, constants, target.compute)
                if passed:
                    break
                if version >= newest:
                    raise BuildError(f"for target {target}:\n{_explained(log)}")
                asked = [
                    (int(a), int(b)) for a, b in re.findall(r"requires PTX ISA \.version (\d+)\.(\d+)", log)
                ]
                following = min((known for known in PTX_RELEASES if known > version), default=newest)
                # What an instruction needs on one target, it needs on the next.
                version = needed = min(max([following, *asked]), newest)
            floors[target] = version
        return floors

    def assemble(
        self, version: Version, target: Target, constants: Mapping[str, int], choices: Choices | None = None
    ) -> Assembly:
        """As a load would. Unlike the quick check, it finds unresolved symbols and too much shared memory."""
        passed, log = self._run(version, target, constants, target.sm, choices)
        if not passed:
            values = ", ".join(f"{name}={value}" for name, value in constants.items())
            raise BuildError(f"for target {target}{values and f' with {values}'}:\n{_explained(log)}")
        if undefined := re.search(r"Unresolved extern variable '[\w$]+'", log):
            raise BuildError(f"for target {target}:\n{_explained(undefined[0])}")
        return read_log(log)

    def _run(
        self,
        version: Version,
        target: Target,
        constants: Mapping[str, int],
        arch: str,
        choices: Choices | None = None,
    ) -> tuple[bool, str]:
        """With `choices`, the dead code is cut first."""
        arguments = [f"-arch={arch}", "-v", *self.options]

        def run() -> bytes:
            text = self.body.text
            if choices:
                parts = cached_outline(self.cache, text, choices).divide(text)
                text = "".join(part.live(constants) for part in parts)
            ptx = put_constants(packing.with_header(text, version, target), constants)
            with tempfile.TemporaryDirectory(prefix="ptxwheel-") as folder:
                Path(folder, "module.ptx").write_bytes(ptx.encode("ascii"))
                done = subprocess.run(
                    [self.toolchain.ptxas, *arguments, "module.ptx", "-o", "module.cubin"],
                    cwd=folder,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    check=False,
                )
            log = done.stdout.decode(errors="replace")
            # Cache only a verdict on the PTX itself, not a killed process or a full disk.
            if done.returncode and not re.search(r"line \d+; (error|fatal)", log):
                status = f"ptxas ended with status {done.returncode}."
                raise BuildError(f"for target {target}:\n{_explained(log) or status}")
            return f"{int(done.returncode == 0)}{log}".encode()

        inputs = ["ptxas", self.toolchain.identity, self.body.digest, version, arguments, dict(constants)]
        cut = [ANALYSIS, choices] if choices else []
        verdict = self.cache.get([*inputs, *cut], run).decode().replace("\r\n", "\n")
        return verdict[0] == "1", verdict[1:]


def read_log(log: str) -> Assembly:
    """Read what `ptxas -v` printed."""
    usage = {}
    # A kernel that the report left out would be left out of the bundle.
    for section in log.split("Compiling entry function ")[1:] or [""]:
        report = re.match(r"(?s)'(.+?)'(.*?\d+ bytes spill stores.*?Used \d+ registers[^\n]*)", section)
        if report is None:
            raise BuildError(
                f"because ptxas did not report each kernel's registers and spills. {INSTALL_ADVICE} "
                f"It printed:\n{log.strip()}"
            )
        figures = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes smem")
        usage[report[1]] = Usage(*(max(map(int, re.findall(each, report[2])), default=0) for each in figures))
    # ptxas reports serialised wgmma and an ignored setmaxnreg as "info", not as warnings.
    warnings = re.findall(r"(?m)^ptxas.*?(?:warning\s*:|Potential Performance Loss:)\s*(.*\S)", log)
    return Assembly(usage, list(dict.fromkeys(warnings)))


def _explained(log: str) -> str:
    lines = [line for line in log.splitlines() if not re.match(r"ptxas info|\s+\d+ bytes stack", line)]
    if len(lines) > _MOST_ERROR_LINES:
        lines[_MOST_ERROR_LINES:] = [f"... and {len(lines) - _MOST_ERROR_LINES} more lines"]
    if re.search(r"not supported on \.target|requires \.target", log):
        lines.append("Give the module `targets` in kernel.toml, or guard that code with #if __CUDA_ARCH__.")
    if unresolved := re.search(r"Unresolved extern \w+ '([\w$]+)'", log):
        lines.append(_unresolved_advice(demangled(unresolved[1])))
    return "\n".join(lines)


def _unresolved_advice(name: str) -> str:
    if re.match(r"(__)?cuda[A-Z]", name):
        return (
            f"{name} is in CUDA's device runtime, which a PTX wheel cannot link. Launch kernels from Python."
        )
    return (
        f"No file of the module defines {name}. List the file that does in the module's `source`, as in "
        '`source = ["kernel.cu", "helpers.cu"]`.'
    )
