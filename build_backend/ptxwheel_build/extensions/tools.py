"""The commands that compile an extension.

nvcc only says what it would run. Running those steps here lets each be cached and done in parallel, and
replaces the fat binary with the name of a module. Host and device code still agree on every symbol.
"""

import contextlib
import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ptxwheel.targets import Target
from ptxwheel_build.compile import line_tables
from ptxwheel_build.compile.libraries import find_library
from ptxwheel_build.compile.nvcc import Nvcc, execute
from ptxwheel_build.config.extension_spec import ExtensionSpec
from ptxwheel_build.errors import BuildError
from ptxwheel_build.extensions.inputs import Inputs

RUNTIME = Path(os.path.abspath(__file__)).with_name("runtime")
UNIT = "unit"
"""The stem of each file that the steps write."""
FOR_A_LIBRARY = ("-O2", "-fPIC", "-fno-semantic-interposition", "-ffunction-sections", "-fdata-sections")

# The last two restore CUDA 12's defaults, under which one file may launch another's template.
_NVCC_OPTIONS = (
    "--extended-lambda", "--expt-relaxed-constexpr", "-static-global-template-stub=false",
    "-device-entity-has-hidden-visibility=false",
)  # fmt: skip
_FOLDER, _SOURCE = "PTXWHEEL_FOLDER", "PTXWHEEL_SOURCE"


class Steps(NamedTuple):
    """nvcc's commands for one target."""

    preprocess_host: list[str]
    split_host: list[str]
    preprocess_device: list[str]
    compile_device: list[str]
    compile_host: list[str]


class Tools:
    def __init__(self, spec: ExtensionSpec, inputs: Inputs, targets: Sequence[Target], scratch: Path) -> None:
        self.root, self.scratch = spec.root, scratch
        self._inputs = inputs
        nvcc = Nvcc()
        self.toolchain, self.compiler = nvcc.toolchain, nvcc.host_compiler
        self.oldest_known = min(known := nvcc.capabilities())
        if unknown := [t for t in targets if t > self.oldest_known and Target(*t.capability) not in known]:
            raise BuildError(
                f"nvcc {self.toolchain.release} cannot compile {spec.name} for {unknown[0]}. Remove it from "
                "the matrix: later GPUs run the PTX of an earlier target."
            )
        self.identity = nvcc.identity
        folders = self._header_folders()
        self._local = sorted({*folders, *self.toolchain.include, RUNTIME.parents[1], scratch}, reverse=True)
        self.runtime_flags = [f"-I{RUNTIME / 'include'}", *(f"-isystem{f}" for f in self.toolchain.include)]
        self.runtime_flags += [f"-ffile-prefix-map={folder}/=" for folder in reversed(self._local)]

        options = spec.options.compiler
        macros = [word for word in options if word[:2] in ("-D", "-U")]
        self.preprocessor_flags = [
            *(
                f"-D{name}={text}"
                for name, text in inputs.support.defines.items()
                if name not in spec.defines
            ),
            f"-D{module_function(spec.name)}=ptxwheel_own_module",  # runtime/start.cpp calls it
            *macros,
            *(f"-D{name}={text}" for name, text in spec.defines.items()),
            *(f"-I{os.path.relpath(folder, spec.root)}" for folder in spec.include),
            *(f"-I{folder}" for folder in folders),
            *self.runtime_flags,
        ]
        standards = [found[1] for word in options if (found := re.fullmatch(r"--?std=(.*)", word))]
        self.standard = f"-std={[*standards, 'c++17'][len(standards) - 1]}"
        passed_on = (re.fullmatch(r"--?(?:Xcompiler|compiler-options)=(.*)", word) for word in options)
        self.host_flags = [
            *FOR_A_LIBRARY,
            *(w for f in passed_on if f for w in re.split(r"[, ]+", f[1]) if w),
        ]
        # Otherwise the loader would give all extensions one copy of a template's static variables.
        if "clang" not in nvcc.identity:
            self.host_flags.append("-fno-gnu-unique")
        others = [word for word in options if word not in macros and not re.match(r"--?std=", word)]
        self.has_line_table = spec.source_lines and line_tables.OPTION not in options
        others += [line_tables.OPTION] * self.has_line_table
        listed = ",".join(dict.fromkeys(_arch_number(target) for target in targets))
        self.steps = {target: self._ask_nvcc(others, target, listed) for target in targets}

    def _header_folders(self) -> list[Path]:
        support, generated = self._inputs.support, self.scratch / "include"
        for name, text in support.generated.items():
            (generated / name).parent.mkdir(parents=True, exist_ok=True)
            (generated / name).write_text(text, "utf-8")
        libraries = [find_library(name) for name in support.headers]
        for wheel in self._inputs.nvidia_wheels:
            with contextlib.suppress(BuildError):  # `explained` names it, if the compiler does miss it
                libraries.append(find_library(wheel.partition("==")[0]))
        found = [*support.include, generated, *(each for library in libraries for each in library.folders)]
        return [folder for folder in dict.fromkeys(found) if folder not in self.toolchain.include]

    def _ask_nvcc(self, options: list[str], target: Target, arch_list: str) -> Steps:
        """A target that is too old for nvcc is compiled as its oldest, but with its own __CUDA_ARCH__."""
        compute = max(target, self.oldest_known).compute
        (self.scratch / f"{UNIT}.cu").touch()
        done = execute(
            [
                *(str(self.toolchain.compiler), "--dryrun", f"-ccbin={self.compiler}", self.standard),
                *(*_NVCC_OPTIONS, *options, f"-gencode=arch={compute},code={compute}", "--keep"),
                *(f"--keep-dir={_FOLDER}", "-c", f"{UNIT}.cu", "-o", f"{_FOLDER}/{UNIT}.o"),
            ],
            self.scratch,
        )
        if done.returncode:
            raise BuildError(
                f"pyproject.toml: nvcc refuses the extension's `options`:\n{done.stdout.strip()}"
            )
        home = self.toolchain.compiler.parent
        programs = {"cudafe++": home / "cudafe++", "$CICC_PATH/cicc": home.parent / "nvvm/bin/cicc"}
        replacements = {
            r"^-D__CUDA_ARCH_LIST__=.*": f"-D__CUDA_ARCH_LIST__={arch_list}",
            r"^-D__CUDA_ARCH__=.*": f"-D__CUDA_ARCH__={_arch_number(target)}",
            rf"^(.*/)?{UNIT}\.cu$": _SOURCE,
            r"/bin/\.\./+include": "/include",
        }
        commands = []
        for line in re.findall(r"(?m)^#\$ (?!\w+=|ptxas|fatbinary|rm )(.*)", done.stdout):
            program, *words = shlex.split(line)
            for pattern, replacement in replacements.items():
                words = [re.sub(pattern, replacement, word) for word in words]
            # That would hash the source's absolute path into the names of anonymous namespaces.
            words = [word for word in words if word != "--gen_module_id_file"]
            commands.append([str(programs.get(program, self.compiler)), *words])
        if len(commands) != len(Steps._fields):
            raise BuildError(
                f"nvcc would take unknown steps. Remove what causes them from `options`:\n{done.stdout}"
            )
        steps = Steps(*commands)
        for command in (steps.preprocess_host, steps.preprocess_device):
            command[1:1] = [*self.preprocessor_flags, *self.host_flags]
        steps.compile_host[1:1] = [*self.runtime_flags, *self.host_flags]
        return steps

    def run(self, command: Sequence[str], source: str = "", folder: Path | None = None) -> str:
        """What it printed. It runs at the project's root, so that `__FILE__` and messages start there."""
        words = [source if word == _SOURCE else word.replace(_FOLDER, str(folder)) for word in command]
        libdevice = self.toolchain.compiler.parents[1] / "nvvm/libdevice"
        done = execute(words, self.root, NVVMIR_LIBRARY_DIR=str(libdevice))
        if done.returncode:
            raise BuildError(self.explained(done))
        return done.stdout.strip()

    def explained(self, done: "subprocess.CompletedProcess[str]") -> str:
        output = done.stdout.strip() or f"{Path(done.args[0]).name} ended with status {done.returncode}."
        advice = [self.hint(output)]
        if not advice[0] and re.search(r"No such file or directory|file not found", output):
            advice.append("List a header's folder under `include`, or its distribution under `headers`.")
            if wheels := " ".join(self._inputs.nvidia_wheels):
                advice.append(f"A build with no isolation may also need `pip install {wheels}`.")
        return "\n".join(filter(None, [output, *advice]))

    def cuda_header(self, name: str) -> str:
        path = next(folder / name for folder in self.toolchain.include if (folder / name).exists())
        return path.read_text("utf-8", "replace")

    def hint(self, output: str) -> str:
        return self._inputs.support.hint(output)

    @property
    def local_folders(self) -> list[Path]:
        """Those that differ between machines, and between isolated builds."""
        return self._local

    def digest(self, *parts: bytes | Sequence[str]) -> str:
        """Of texts and commands, wherever the tools and headers are installed."""
        data = b"\0".join(part if isinstance(part, bytes) else os.fsencode("\0".join(part)) for part in parts)
        for folder in (*self._local, self.toolchain.compiler.parents[1]):
            data = data.replace(os.fsencode(folder), b"")
        return hashlib.sha256(data).hexdigest()


def module_function(extension: str) -> str:
    """The function by which Python imports it."""
    return f"PyInit_{extension.rpartition('.')[2]}"


def file_of(command: Sequence[str], option: str, folder: Path) -> Path:
    """The file that a step names after `option`."""
    return folder / Path(command[command.index(option) + 1]).name


def _arch_number(target: Target) -> str:
    return str(100 * target.major + 10 * target.minor)
