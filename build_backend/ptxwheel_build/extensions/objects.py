"""Compiles one source file of an extension: to an object, and if it is CUDA, to PTX for each target.

Each step is cached under its preprocessed text, so nothing that the compiler reads can be missed.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle.manifest import FunctionInfo, ModuleInfo
from ptxwheel.bundle.writer import ShippedModule
from ptxwheel.targets import Target
from ptxwheel_build.compile.alternatives import chosen_for, split_at, thresholds
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.compiler import read_output
from ptxwheel_build.compile.cpp_parser import Declaration, find_kernels
from ptxwheel_build.compile.local_paths import without_local_paths
from ptxwheel_build.compile.names import named_parameters, source_names
from ptxwheel_build.compile.ptx import read_body
from ptxwheel_build.compile.ptxas import PtxasCheck
from ptxwheel_build.compile.toolchain import find_toolchain
from ptxwheel_build.compile.units import share_compiles
from ptxwheel_build.console import listed, say, warn
from ptxwheel_build.errors import BuildError
from ptxwheel_build.extensions.tools import UNIT, Tools, file_of

_MODULE_ID = "--module_id_file_name"


class Compiled(NamedTuple):
    code: bytes
    """The object file."""
    modules: Sequence[ShippedModule] = ()
    refusals: Sequence[tuple[Target, str]] = ()
    """The targets that are older than nvcc knows, and that the source does not compile for."""


class _DeviceCode(NamedTuple):
    modules: list[ShippedModule]
    stub: str
    """Host code that registers the kernels and packs their arguments."""


class SourceCompiler:
    """Its methods wait for the pool, which runs the tools, so they must not themselves run in it."""

    def __init__(
        self,
        tools: Tools,
        cache: BuildCache,
        pool: Executor,
        assembler_options: Sequence[str],
        assembles: bool,
    ) -> None:
        self._tools, self._cache, self._pool = tools, cache, pool
        self._assembler_options, self._assembles = tuple(assembler_options), assembles
        self._warned: set[str] = set()

    def host_file(self, source: str, preprocessor_flags: Sequence[str], flags: Sequence[str]) -> Compiled:
        tools = self._tools
        language = ["-x", "c" if source.endswith(".c") else "c++"]
        flags = [word for word in flags if language[1] == "c++" or not word.startswith("-std=")]

        def work(folder: Path) -> bytes:
            text, output = folder / "text", folder / "object"
            self._run([tools.compiler, *language, *flags, *preprocessor_flags, "-E", source, "-o", str(text)])

            def make() -> bytes:
                kind = f"{language[1]}-cpp-output".removeprefix("c-")
                self._run([tools.compiler, "-x", kind, *flags, "-c", str(text), "-o", str(output)])
                if not os.path.isabs(source):
                    say(f"compiled {source}")
                return output.read_bytes()

            return self._cached(tools.digest(text.read_bytes(), [*language, *flags]), make)

        with tempfile.TemporaryDirectory(dir=tools.scratch) as name:
            return Compiled(self._pool.submit(work, Path(name)).result())

    def cuda_file(self, source: str) -> Compiled:
        with tempfile.TemporaryDirectory(dir=self._tools.scratch) as name:
            folders = {target: Path(name, str(target)) for target in self._tools.steps}
            refusals: list[tuple[Target, str]] = []

            def attempt(targets: list[Target], work: Callable[[], object]) -> object:
                try:
                    return work()
                except BuildError as error:
                    if max(targets) >= self._tools.oldest_known or max(folders) in targets:
                        raise BuildError(f"for {listed(targets)}:\n{error}") from None
                    refusals.extend((target, str(error)) for target in targets)
                    return None

            def preprocess(target: Target) -> object:
                return attempt([target], lambda: self._preprocess(source, target, folders[target]))

            def compile_group(group: list[Target]) -> object:
                first = group[0]
                return attempt(
                    group, lambda: self._device_code(source, group, folders[first], str(texts[first]))
                )

            texts = dict(zip(folders, self._pool.map(preprocess, folders), strict=True))
            groups = share_compiles({target: text for target, text in texts.items() if text})
            # As in nvcc, the stub is the newest target's. That is also the most telling to fail first.
            groups.sort(key=max, reverse=True)
            made = [each for each in self._pool.map(compile_group, groups) if isinstance(each, _DeviceCode)]
            code = self._pool.submit(self._host_code, source, folders[max(folders)], made[0].stub).result()
        return Compiled(code, [module for each in made for module in each.modules], refusals)

    def _preprocess(self, source: str, target: Target, folder: Path) -> str:
        steps = self._tools.steps[target]
        folder.mkdir()
        name = re.sub(r"\W", "_", Path(source).name, flags=re.ASCII)
        module_id = f"_{hashlib.sha256(os.fsencode(source)).hexdigest()[:8]}_{len(name)}_{name}_0"
        file_of(steps.compile_device, _MODULE_ID, folder).write_text(module_id)
        self._run(steps.preprocess_device, source, folder)
        return self._tools.digest(file_of(steps.preprocess_device, "-o", folder).read_bytes())

    def _device_code(self, source: str, targets: list[Target], folder: Path, text: str) -> _DeviceCode:
        tools, command = self._tools, self._tools.steps[targets[0]].compile_device

        def make() -> bytes:
            self._run(command, source, folder)
            ptx, stub = (
                os.fsdecode(file_of(command, o, folder).read_bytes()) for o in ("-o", "--stub_file_name")
            )
            say(f"compiled {source} for {listed(targets)}")
            body = without_local_paths(ptx, [*tools.local_folders, tools.root])
            preprocessed = read_output(file_of(tools.steps[targets[0]].preprocess_device, "-o", folder))
            return json.dumps([body, stub.replace(f"{folder}/", ""), find_kernels(preprocessed)]).encode()

        ptx, stub, found = json.loads(self._cached(tools.digest([text, source, "kernels"], command), make))
        kernels = [Declaration(*fields) for fields in found]
        groups = split_at(thresholds(ptx), targets)
        modules = [self._checked(source, chosen_for(group[0], ptx), group, kernels) for group in groups]
        return _DeviceCode([module for each in modules for module in each], stub)

    def _checked(
        self, source: str, ptx: str, targets: list[Target], kernels: list[Declaration]
    ) -> list[ShippedModule]:
        body = read_body(ptx, keeps_variables=True, splits_off_lines=self._tools.has_line_table)
        oldest = targets[0]
        toolchain = find_toolchain() if oldest < self._tools.oldest_known else self._tools.toolchain
        ptxas = PtxasCheck(toolchain, self._cache, body, self._assembler_options)
        floors = ptxas.floors(targets, {})
        # The loader needs the registers of a kernel that trades them.
        is_measured = body.signatures and (self._assembles or body.needs_whole_program)
        usage = ptxas.assemble(floors[oldest], oldest, {}).usage if is_measured else {}
        names = source_names(body.signatures)
        info = ModuleInfo(
            name=source,
            digest="",
            ptx_version=floors[oldest],
            whole_program=body.needs_whole_program,
            assembler_options=self._assembler_options,
            functions={
                symbol: FunctionInfo(symbol, parameters, *usage.get(symbol, (None, None, None)))._replace(
                    source_parameters=named_parameters(symbol, len(parameters), kernels),
                    source_name=names[symbol],
                )
                for symbol, parameters in body.signatures.items()
            },
            measured_on=str(oldest) if usage else "",
            int64_type="long",
        )
        return [
            ShippedModule(
                target, info._replace(ptx_version=floors[target]), body.text, source, body.source_lines
            )
            for target in targets
        ]

    def _host_code(self, source: str, folder: Path, stub: str) -> bytes:
        tools, steps = self._tools, self._tools.steps[max(self._tools.steps)]
        self._run(steps.preprocess_host, source, folder)

        def make() -> bytes:
            self._run(steps.split_host, source, folder)
            file_of(steps.split_host, "--stub_file_name", folder).write_bytes(os.fsencode(stub))
            letters = "".join(f"\\{byte:03o}" for byte in source.encode())
            (folder / f"{UNIT}.fatbin.c").write_text(f'static const char __fatDeviceText[] = "{letters}";\n')
            self._run(steps.compile_host, source, folder)
            say(f"compiled {source}")
            return file_of(steps.compile_host, "-o", folder).read_bytes()

        text = file_of(steps.preprocess_host, "-o", folder).read_bytes()
        return self._cached(tools.digest(text, [stub, source], steps.split_host, steps.compile_host), make)

    def _cached(self, digest: str, make: Callable[[], bytes]) -> bytes:
        return self._cache.get(["extension", self._tools.identity, digest], make)

    def _run(self, command: Sequence[str], source: str = "", folder: Path | None = None) -> None:
        log = self._tools.run(command, source, folder)
        if log and log not in self._warned:
            self._warned.add(log)
            warn(log)
