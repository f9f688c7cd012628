"""Reads a bundle, unpacking and checking each part when it is first needed."""

import contextlib
import json
import os
import struct
import zlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any, TypeVar

from ptxwheel.bundle import shapes
from ptxwheel.bundle.manifest import ModuleInfo
from ptxwheel.bundle.wheel_paths import FOLDER, SUFFIX
from ptxwheel.errors import ArgumentError, BundleError, TargetError, choices
from ptxwheel.targets import VULKAN, Target, Version, choose_target, oldest_cuda, parse_target

if TYPE_CHECKING:
    from ptxwheel.bundle.parts import Part
    from ptxwheel.ptx.source_lines import SourceLines

MAGIC = b"\x89PTXB\r\n\x1a"
FORMAT = 3
HEADER = struct.Struct("<8sIIQ")  # magic, format, packed size of the index, size of the file

MAX_FILE_BYTES = 256 << 20
MAX_MANIFEST_BYTES = 32 << 20
MAX_BLOCK_BYTES = 64 << 20
MAX_MODULE_BYTES = 256 << 20

_Decoded = TypeVar("_Decoded")


class Bundle:
    """A kernel's modules for every target. Each part is unpacked and checked when first needed."""

    def __init__(self, data: bytes, path: str) -> None:
        self.path = path
        self.size = len(data)
        index_size = _check_header(data, len(data), path)
        self._payload = memoryview(data)[HEADER.size + index_size :]
        self._modules: dict[Target, _Modules] = {}
        with _errors_as_damage(path):
            index = self._unpack_json(data[HEADER.size : HEADER.size + index_size])
            shapes.check_shape(index, shapes.INDEX)
            self.kernel: str = index["kernel"]
            self.package: str = index["package"]
            self.distribution: str = index["distribution"]
            self.release: str = index["release"]
            self.interface: str | None = index.get("interface")
            self.sources: dict[str, Any] | None = index.get("sources")
            """What an in-place build was made from, for `ptxwheel.bundle.staleness`; None in a wheel."""
            self._analysis = index.get("analysis")
            self._blocks: list[list[int]] = index["blocks"]
            self._manifests = {parse_target(name): span for name, span in index["manifests"].items()}
            self._addons = {parse_target(name): span for name, span in (index.get("addons") or {}).items()}
        self.targets = tuple(sorted(self._manifests))
        self.addon_targets = tuple(sorted(self._addons))
        """No device chooses these. Their modules are offered beside those of a target that they run on."""
        self.ptx_targets = tuple(target for target in self.targets if target != VULKAN)

    def __repr__(self) -> str:
        return f"<Bundle {self.kernel!r} of {self.distribution} {self.release}>"

    def modules(self, target: Target | str) -> Mapping[str, ModuleInfo]:
        """The modules of one of `targets` or `addon_targets`, by name."""
        return self._modules_of(parse_target(target))

    def info(self, target: Target | str, name: str) -> ModuleInfo:
        """One module, or an error that lists the others."""
        modules = self.modules(target)
        if name not in modules:
            raise ArgumentError(
                f"Kernel {self.kernel!r} has no module {name!r} for target {target}. {choices(name, modules)}"
            )
        return modules[name]

    def exports(self, target: Target | str) -> Mapping[str, Mapping[str, int]]:
        """Each module's exports. This is quicker than `modules`, which decodes all that a record holds."""
        return _Exports(self._modules_of(parse_target(target)).records, self.path)

    def ptx(self, target: Target | str, name: str, constants: Mapping[str, object] | None = None) -> str:
        """A module's PTX, ready to assemble."""
        # A cache hit never gets here, so it need not import lzma or the parser.
        from ptxwheel.bundle import compact, packing
        from ptxwheel.ptx.constants import put_constants

        target = parse_target(target)
        info = self.info(target, name)
        if target == VULKAN:
            raise _no_ptx(name)
        values = info.resolve(constants or {})
        with _errors_as_damage(self.path):
            record = self._modules_of(target).records[name]
            if "parts" in record:
                body = "".join(part.original() for part in self._parts(info, self._table(record)[0]))
            else:
                body = self._body(target, info).decode()
                body = compact.decode(body) if record.get("compact") else body
            text = packing.with_header(body, info.ptx_version, target)
            if packing.digest(text) != info.digest:
                raise ValueError(f"the PTX of module {name!r} fails its checksum")
            return put_constants(text, values)

    def is_analysed(self) -> bool:
        """Whether `live_ptx` can be used: the build has done that work, and with no fault known since."""
        from ptxwheel.ptx.cuts import ANALYSIS

        return bool(self._analysis == ANALYSIS)

    def live_ptx(
        self, target: Target, info: ModuleInfo, values: Mapping[str, int], symbol: str
    ) -> str | None:
        """The PTX without the code that `values` switch off. With a `symbol`, it has only that kernel.

        None if that kernel needs the whole module. Each remaining line keeps its number.
        """
        from ptxwheel.bundle import packing
        from ptxwheel.ptx.constants import put_constants

        if target == VULKAN:
            raise _no_ptx(info.name)
        with _errors_as_damage(self.path):
            table, kernels = self._table(self._modules_of(target).records[info.name])
            if symbol and symbol not in kernels:
                return None
            wanted = kernels[symbol] if symbol else range(len(table))
            parts = self._parts(info, [table[number] for number in wanted])
            texts = ["\n" * min(lines, info.ptx_bytes) or " " for *_, lines in table[: wanted[-1] + 1]]
            for number, part in zip(wanted, parts, strict=True):
                texts[number] = part.live(values)
            text = packing.with_header("".join(texts), info.ptx_version, target)
            text = put_constants(text.rstrip() + "\n" if symbol else text, values)
            if all(part.cuts.foresees(values) for part in parts):
                return text
        from ptxwheel.ptx.dead_code import without_dead_code

        return without_dead_code(text)

    def entry_registers(self, target: Target, name: str) -> dict[str, int] | None:
        """How many registers surely let each kernel that uses `setmaxnreg` run, if the build could tell."""
        with _errors_as_damage(self.path):
            found = self._unpack_json(self._slice(self._modules_of(target).records[name]["parts"]))[2:3]
            return None if found in ([], [None]) else {key: int(count) for key, count in found[0].items()}

    def source_lines(self, target: Target, info: ModuleInfo) -> "SourceLines | None":
        """The line of source behind each line of a module's PTX, if the build kept that beside it."""
        from ptxwheel.ptx.source_lines import SourceLines

        with _errors_as_damage(self.path):
            if not (span := self._modules_of(target).records[info.name].get("source_lines")):
                return None
            block, start, size = span
            return SourceLines.decode(self._unpack(info, block, start + size)[start:])

    def spirv(self, target: Target | str, name: str) -> bytes:
        """A shader's SPIR-V. Its constants are given to the driver, under `ModuleInfo.constant_ids`."""
        from ptxwheel.bundle import packing

        target = parse_target(target)
        info = self.info(target, name)
        if target != VULKAN:
            raise TargetError(f"Module {name!r} is PTX on target {target}, and has no SPIR-V.")
        with _errors_as_damage(self.path):
            code = self._body(target, info)
            if packing.digest(code) != info.digest:
                raise ValueError(f"the SPIR-V of module {name!r} fails its checksum")
            return code

    def choose_target(self, arch: Target, forced: Target | None = None) -> Target:
        """The target for a device. `forced` is the one that `PTXWHEEL_TARGET` names."""
        if forced is None:
            return choose_target(self.targets, arch)
        usable = [target for target in self.targets if target.runs_on(arch)]
        if forced not in usable:
            problem = (
                f"does not run on compute capability {arch}"
                if forced in self.targets
                else f"is not among the targets of kernel {self.kernel!r}"
            )
            choices = f", or choose from: {', '.join(map(str, usable))}" if usable else ""
            raise TargetError(f"PTXWHEEL_TARGET={forced} {problem}. Unset it{choices}.")
        return forced

    def oldest_cuda(self, target: Target | str) -> Version:
        """The oldest CUDA release that assembles every module of `target`."""
        newest_ptx = max((info.ptx_version for info in self.modules(target).values()), default=(0, 0))
        return oldest_cuda(newest_ptx, parse_target(target))

    def _body(self, target: Target, info: ModuleInfo) -> bytes:
        block, start, size = self._modules_of(target).records[info.name]["body"]
        return self._unpack(info, block, start + size)[start:]

    def _table(self, record: Mapping[str, Any]) -> tuple[list[list[int]], dict[str, list[int]]]:
        """Where each part of a body is, and which of them each kernel needs."""
        table, kernels, *_ = self._unpack_json(self._slice(record["parts"]))
        return [row[:5] for row in table], kernels

    def _parts(self, info: ModuleInfo, rows: list[list[int]]) -> list["Part"]:
        from ptxwheel.bundle.parts import Decoder

        ends = {block: start + size for block, start, size, *_ in sorted(rows)}
        decoders = {block: Decoder(self._unpack(info, block, end)) for block, end in ends.items()}
        parts = [decoders[block].part(start, size) for block, start, size, *_ in rows]
        if [part.checksum for part in parts] != [checksum for *_, checksum, _ in rows]:
            raise ValueError(f"the PTX of module {info.name!r} fails its checksum")
        return parts

    def _unpack(self, info: ModuleInfo, block: int, end: int) -> bytes:
        from ptxwheel.bundle import packing

        for size, limit in ((end, MAX_BLOCK_BYTES), (info.ptx_bytes, MAX_MODULE_BYTES)):
            if size > limit:
                raise _too_large(self.path, f"module {info.name!r} unpacks to", limit)
        return packing.unpack(self._slice(self._blocks[block]), end)

    def _modules_of(self, target: Target) -> "_Modules":
        if target not in self._modules:
            spans = [each[target] for each in (self._manifests, self._addons) if target in each]
            if not spans:
                raise TargetError(
                    f"Kernel {self.kernel!r} was not built for target {target}. "
                    f"The shipped targets are {', '.join(map(str, self.targets))}."
                )
            with _errors_as_damage(self.path):
                records = [record for span in spans for record in self._unpack_json(self._slice(span))]
                named = {record["name"]: record for record in records}
                if not all(isinstance(name, str) for name in named):
                    raise ValueError("a module has no name")
                self._modules[target] = _Modules(named, self.path)
        return self._modules[target]

    def _slice(self, span: list[int]) -> memoryview:
        offset, size = span
        return self._payload[offset : offset + size]

    def _unpack_json(self, packed: bytes | memoryview) -> Any:
        decompressor = zlib.decompressobj()
        text = decompressor.decompress(packed, MAX_MANIFEST_BYTES + 1)
        if len(text) > MAX_MANIFEST_BYTES:
            raise _too_large(self.path, "its manifest unpacks to", MAX_MANIFEST_BYTES)
        if not decompressor.eof or decompressor.unused_data:
            raise ValueError("a manifest has the wrong length")
        return json.loads(text)


class _Records(Mapping[str, _Decoded]):
    """Decodes a record only when asked, since a load wants one module of many."""

    def __init__(self, records: dict[str, Any], path: str) -> None:
        self.records = records
        self._path = path
        self._decoded: dict[str, _Decoded] = {}

    def __getitem__(self, name: str) -> _Decoded:
        if name not in self._decoded:
            record = self.records[name]
            with _errors_as_damage(self._path):
                self._decoded[name] = self._decode(record)
        return self._decoded[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    @abstractmethod
    def _decode(self, record: Any) -> _Decoded: ...


class _Modules(_Records[ModuleInfo]):
    def _decode(self, record: Any) -> ModuleInfo:
        shapes.check_shape(record, shapes.MODULE)
        return ModuleInfo.from_json(record)


class _Exports(_Records[Mapping[str, int]]):
    def _decode(self, record: Any) -> Mapping[str, int]:
        shapes.check_shape(record, {"exports": shapes.MODULE["exports"]})
        exports: Mapping[str, int] = record["exports"]
        return exports


def read_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Read a bundle file whole, so that upgrading its package cannot disturb a running process."""
    name = os.fspath(path)
    try:
        with open(name, "rb", buffering=0) as file:
            return _read(file, os.fstat(file.fileno()).st_size, name)
    except OSError as error:
        raise BundleError(f"Cannot read the bundle {name}: {error.strerror}.") from None


def read_wheel(path: str | os.PathLike[str]) -> list[Bundle]:
    """The bundles in a wheel file, which need not be installed."""
    import zipfile

    name = os.fspath(path)
    bundles = []
    try:
        with zipfile.ZipFile(name) as wheel:
            for member in wheel.infolist():
                folder, _, filename = member.filename.rpartition("/")
                if folder.endswith(f"/{FOLDER}") and filename.endswith(SUFFIX):
                    with wheel.open(member) as file:
                        bundles.append(_read(file, member.file_size, f"{name}/{member.filename}"))
    except (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise BundleError(f"Cannot read the wheel {name}: {error}. Fetch or build it again.") from None
    return bundles


def _read(file: IO[bytes], size: int, path: str) -> Bundle:
    _check_header(file.read(HEADER.size), size, path)
    file.seek(0)
    return Bundle(file.read(size), path)


def _check_header(data: bytes, file_size: int, path: str) -> int:
    """Refuse what the first bytes already rule out, and return the packed size of the index."""
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise _damaged(path, "it does not start like a bundle")
    _, version, index_size, stated_size = HEADER.unpack_from(data)
    if version > FORMAT:
        raise BundleError(
            f"The bundle {path} has format {version}, and this ptxwheel reads up to format {FORMAT}. "
            "Upgrade ptxwheel."
        )
    if version < 1:
        raise _damaged(path, "it states no format")
    if file_size > MAX_FILE_BYTES:
        raise _too_large(path, "it holds", MAX_FILE_BYTES)
    if file_size != stated_size:
        raise _damaged(path, f"it has {file_size} bytes and should have {stated_size}")
    return int(index_size)


@contextlib.contextmanager
def _errors_as_damage(path: str) -> Iterator[None]:
    """Report any error in decoding a bundle's contents as damage to that bundle."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, f"{type(error).__name__}: {error}") from None
    except zlib.error:
        raise _damaged(path, "a manifest fails its checksum") from None


def _no_ptx(name: str) -> TargetError:
    return TargetError(f"Module {name!r} is SPIR-V on target {VULKAN}, and has no PTX.")


def _damaged(path: str, reason: str) -> BundleError:
    return BundleError(f"The bundle {path} is damaged ({reason}). Reinstall its package.")


def _too_large(path: str, what: str, limit: int) -> BundleError:
    return BundleError(
        f"The bundle {path} is too large: {what} more than the limit of {limit >> 20} MiB. "
        "Reinstall its package, or split the kernel if it is yours."
    )
