"""From an extension's sources to its library and the modules of its bundle."""

import hashlib
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ptxwheel.bundle.writer import ShippedModule
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.config.extension_spec import CUDA_SUFFIX, ExtensionSpec
from ptxwheel_build.config.project import Project
from ptxwheel_build.console import listed, warn
from ptxwheel_build.errors import BuildError
from ptxwheel_build.extensions.inputs import Inputs
from ptxwheel_build.extensions.linking import Linked, link
from ptxwheel_build.extensions.objects import Compiled, SourceCompiler
from ptxwheel_build.extensions.tools import FOR_A_LIBRARY, RUNTIME, Tools


class BuiltExtension(NamedTuple):
    library: Linked
    modules: list[ShippedModule]


def build_extension(
    project: Project, spec: ExtensionSpec, inputs: Inputs, cache: BuildCache
) -> BuiltExtension:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BuildError(f"{spec.name} has host code, which ptxwheel builds only on Linux x86-64 so far.")
    if not (targets := [target for target in project.targets if target.format == "ptx"]):
        raise BuildError(f"{spec.name} is CUDA, so the matrix needs a target such as 8.0.")
    jobs = project.settings.jobs
    with (
        tempfile.TemporaryDirectory(prefix="ptxwheel-") as scratch,
        ThreadPoolExecutor(jobs) as pool,
        ThreadPoolExecutor(jobs) as files,
    ):
        tools = Tools(spec, inputs, targets, Path(scratch).resolve())
        compiler = SourceCompiler(tools, cache, pool, spec.options.assembler, project.spill_report)
        work = _plan(spec, inputs, tools, compiler)
        results = files.map(partial(_naming_failure, spec.name), work, work.values())
        compiled = dict(zip(work, results, strict=True))

        refused = _warn_of_refusals(spec.name, compiled)
        modules = [each for file in compiled.values() for each in file.modules if each.target not in refused]
        objects = [file.code for file in compiled.values()]
        # The library and the bundle are two files, and each launch relies on their being of one build.
        digest = hashlib.sha256(b"".join(objects))
        for body in dict.fromkeys(module.body for module in modules):
            digest.update(body.encode() if isinstance(body, str) else body)
        build = int(digest.hexdigest()[:12], 16)
        identity = {"name": spec.name, "package": project.package, "build": build}
        library = link(tools, objects, identity, inputs.support.imported)
    return BuiltExtension(
        library, [m._replace(info=m.info._replace(exports={"build": build})) for m in modules]
    )


def _plan(
    spec: ExtensionSpec, inputs: Inputs, tools: Tools, compiler: SourceCompiler
) -> dict[str, Callable[[], Compiled]]:
    work: dict[str, Callable[[], Compiled]] = {}
    own = [path.relative_to(spec.root).as_posix() for path in spec.sources]
    for name in [*own, *map(str, inputs.support.sources)]:
        flags = [tools.standard, *tools.host_flags]
        is_cuda = name.endswith(CUDA_SUFFIX)
        work[name] = (
            partial(compiler.cuda_file, name)
            if is_cuda
            else partial(compiler.host_file, name, tools.preprocessor_flags, flags)
        )
    errors = re.findall(r"(?m)^\s+(cudaSuccess|cudaError\w+)\s+=", tools.cuda_header("driver_types.h"))
    (tools.scratch / "errors.inc").write_text("".join(f"ERROR({name})\n" for name in errors))
    flags = ["-std=c++17", *FOR_A_LIBRARY, "-fvisibility=hidden"]
    for path in sorted(RUNTIME.glob("*.cpp")):
        work[str(path)] = partial(
            compiler.host_file, str(path), [f"-I{tools.scratch}", *tools.runtime_flags], flags
        )
    return work


def _naming_failure(extension: str, source: str, work: Callable[[], Compiled]) -> Compiled:
    try:
        return work()
    except BuildError as error:
        separator = " " if str(error).startswith("for ") else ":\n"
        raise BuildError(f"{source} of {extension} does not compile{separator}{error}") from None


def _warn_of_refusals(extension: str, compiled: dict[str, Compiled]) -> set[object]:
    """nvcc's own builds would not serve these targets either, so they are only left out."""
    refusals = sorted((target, name, why) for name, file in compiled.items() for target, why in file.refusals)
    targets = sorted({target for target, _, _ in refusals})
    if refusals:
        target, name, why = refusals[-1]
        first_error = next((line for line in why.splitlines() if "error" in line), why)
        warn(
            f"{extension} is not shipped for {listed(targets)}. On {target}, {name} fails with: {first_error}"
        )
    return set(targets)
