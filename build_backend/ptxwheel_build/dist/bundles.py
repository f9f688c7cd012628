"""Builds a project's kernels, packs each into a bundle, and reports on them."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

from ptxwheel.bundle import Bundle, packing
from ptxwheel.bundle.reader import FORMAT
from ptxwheel.bundle.staleness import file_digest, module_files
from ptxwheel.bundle.wheel_paths import SUFFIX
from ptxwheel.bundle.writer import ShippedModule, write_bundle
from ptxwheel.targets import VULKAN, format_version, oldest_driver
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.outlines import cached_outline
from ptxwheel_build.compile.pipeline import build_kernels
from ptxwheel_build.config.kernel_spec import KernelSpec
from ptxwheel_build.config.project import MATRIX_FILE, Project
from ptxwheel_build.console import say, warn


class Release(NamedTuple):
    distribution: str
    version: str


class Packer:
    """Writes bundles. At the end of a `with` block, it trims the build cache."""

    def __init__(self, project: Project, release: Release) -> None:
        self._project, self._release = project, release
        self.cache = BuildCache(project.settings.build_cache)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cache.trim()
        if self.cache.write_error:
            warn(
                f"cannot write to the build cache {self.cache.folder} ({self.cache.write_error}), so the "
                "next build will compile again. Name another folder with PTXWHEEL_BUILD_CACHE."
            )

    def pack(
        self, name: str, modules: list[ShippedModule], interface: str | None, record: dict[str, Any] | None
    ) -> bytes:
        return write_bundle(
            modules,
            kernel=name,
            package=self._project.package,
            distribution=self._release.distribution,
            release=self._release.version,
            interface=interface,
            sources=record,
            outline=functools.partial(cached_outline, self.cache),
            pack_blocks=self._blocks,
        )

    def _blocks(self, groups: list[list[packing.Item]]) -> list[packing.Block]:
        with ThreadPoolExecutor(self._project.settings.jobs) as pool:
            return list(pool.map(self._block, groups))

    def _block(self, items: list[packing.Item]) -> packing.Block:
        def run() -> bytes:
            block = packing.pack_block(items)
            return json.dumps(block.spans).encode() + b"\n" + block.data

        fields = (field for item in items for field in ([item] if isinstance(item, bytes) else item))
        inputs = ["block of parts", FORMAT, packing.FILTER, list(map(packing.digest, fields))]
        spans, _, data = self.cache.get(inputs, run).partition(b"\n")
        return packing.Block(data, json.loads(spans))


def build_bundles(project: Project, release: Release, in_place: Path | None = None) -> dict[str, bytes]:
    """Each bundle by its file name. With `in_place`, their folder, they also record their sources."""
    # Taken first, so that an edit during the build shows as stale.
    records = {spec.name: _record(project, spec, in_place) for spec in project.kernels} if in_place else {}
    bundles = {}
    with Packer(project, release) as packer:
        for kernel in build_kernels(project, packer.cache) if project.kernels else ():
            spec = kernel.spec
            if record := records.get(spec.name):
                record["files"].update(kernel.tree.digests)
            bundles[spec.name + SUFFIX] = packer.pack(spec.name, kernel.modules, spec.interface, record)
    return bundles


def _record(project: Project, kernel: KernelSpec, in_place: Path) -> dict[str, Any]:
    return source_record(project, kernel.spec_file, () if kernel.lists_modules else [kernel.folder], in_place)


def source_record(
    project: Project, spec_file: str, folders: Iterable[Path], in_place: Path
) -> dict[str, Any]:
    """What `ptxwheel.bundle.staleness` compares. The caller adds the source files."""
    configuration = [spec_file] if project.settings.archs else [spec_file, MATRIX_FILE]
    return {
        "root": Path(os.path.relpath(project.root.resolve(), in_place.resolve())).as_posix(),
        "files": {name: file_digest(project.root / name) for name in configuration},
        "folders": {each.relative_to(project.root).as_posix(): module_files(each) for each in folders},
    }


def print_report(bundles: Mapping[str, bytes], outcome: str) -> None:
    for name, data in bundles.items():
        say("\n".join(_describe(Bundle(data, name))))
    say(f"ptxwheel: {outcome}")


def format_size(size: int) -> str:
    return f"{size / 1e6:.2f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _describe(bundle: Bundle) -> Iterator[str]:
    yield f"ptxwheel: kernel {bundle.kernel}, {format_size(bundle.size)}"
    if bundle.ptx_targets:
        yield f"  {'target':<8}{'modules':<9}{'oldest driver':<18}modules that spill"
    for target in sorted({*bundle.ptx_targets, *bundle.addon_targets}):
        modules = bundle.modules(target).values()
        cuda, branch = oldest_driver(bundle.oldest_cuda(target))
        driver = f"CUDA {format_version(cuda)}" + (f" ({branch})" if branch else "")
        spilling = [info for info in modules if any(f.spill_bytes for f in info.functions.values())]
        elsewhere = sorted({info.measured_on for info in spilling} - {str(target)})
        note = f" (as assembled for {', '.join(elsewhere)})" if elsewhere else ""
        is_measured = all(info.measured_on for info in modules)
        spills = f"{len(spilling)}{note}" if is_measured else "not measured without -C spill-report=on"
        yield f"  {target!s:<8}{len(modules):<9}{driver:<18}{spills}"
    if VULKAN in bundle.targets:
        yield f"  shaders for {VULKAN}: {len(bundle.modules(VULKAN))}"
