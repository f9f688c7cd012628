"""Makes the PTX of one module for one target, by compiling its CUDA sources or reading its `.ptx` file."""

import functools
import json
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ptxwheel.bundle.manifest import Field
from ptxwheel.bundle.staleness import file_digest
from ptxwheel.ptx.signatures import signatures
from ptxwheel.targets import Target
from ptxwheel_build.compile import line_tables
from ptxwheel_build.compile.alternatives import chosen_for, thresholds
from ptxwheel_build.compile.cache import BuildCache
from ptxwheel_build.compile.compiler import Compiler, Output, Rejected, Request
from ptxwheel_build.compile.cpp_parser import Declaration
from ptxwheel_build.compile.diagnostics import explain, warnings_in
from ptxwheel_build.compile.layouts import LAYOUT_PROBES, Layouts
from ptxwheel_build.compile.libraries import find_library
from ptxwheel_build.compile.link import link
from ptxwheel_build.compile.misreadings import refuse_tested_constant, refuse_unknown_letters
from ptxwheel_build.compile.names import source_parameters
from ptxwheel_build.compile.preprocessed import Preprocessed, read_preprocessed
from ptxwheel_build.compile.probes import TYPE_PROBES, instance_probes, read_answers, type_probes
from ptxwheel_build.compile.ptx import Body, read_body, read_ptx_source, reading_compiled
from ptxwheel_build.compile.sources import SourceTree, stray_error
from ptxwheel_build.compile.toolchain import Toolchain, find_toolchain, own_headers
from ptxwheel_build.config.kernel_spec import ModuleSpec
from ptxwheel_build.errors import BuildError

_CACHE_FORMAT = 4
"""Raise it when what `read_preprocessed` returns changes."""


class Made(NamedTuple):
    body: Body
    kernels: Sequence[Declaration] = ()
    log: str = ""
    int64_type: str = "long"
    was_cached: bool = True
    thresholds: Collection[int] = ()
    """Of its PTXWHEEL_ASM_SINCE."""
    layouts: Mapping[str, tuple[Field, ...]] = {}
    """The fields of struct parameters, by type."""


class Maker(Protocol):
    """`fingerprint` and `make` run on several threads, with the snapshot as the working folder."""

    toolchain: Toolchain

    def refusal(self, target: Target) -> str | None:
        """Why the module cannot be shipped for `target`, if it cannot."""

    def fingerprint(self, target: Target) -> Hashable | None:
        """Equal on targets for which the compiler reads the same. None if `target` needs its own compile."""

    def make(self, target: Target, shipped_for: Target) -> Made:
        """Compile for `target`. `shipped_for` is that, or a later one that shares its compile."""


class PtxFile:
    def __init__(self, spec: ModuleSpec, tree: SourceTree) -> None:
        self.toolchain = find_toolchain()
        tree.add(spec)
        self._body, self._written_for = read_ptx_source(tree.text(tree.name_of(spec.source)))

    def refusal(self, target: Target) -> str | None:
        """PTX with a suffix has instructions that a plain target does not allow."""
        suffixes = {"": ("", "f", "a"), "f": ("f", "a"), "a": ("a",)}[self._written_for.suffix]
        if self._written_for.runs_on(target) and target.suffix in suffixes:
            return None
        return f"its PTX was written for {self._written_for}"

    def fingerprint(self, target: Target) -> None:
        return None

    def make(self, target: Target, shipped_for: Target) -> Made:
        return Made(self._body)


class CudaSources:
    def __init__(
        self, spec: ModuleSpec, tree: SourceTree, compiler: Compiler, known: list[Target], cache: BuildCache
    ) -> None:
        self.toolchain = compiler.toolchain
        self._spec, self._tree, self._compiler, self._known, self._cache = spec, tree, compiler, known, cache
        self._libraries = [find_library(name) for name in spec.headers]
        self._reach = tree.add(spec)
        # On Windows, NVRTC garbles other names in line information, or fails.
        self._has_line_table = (
            spec.source_lines
            and line_tables.OPTION not in spec.options.compiler
            and all(map(str.isascii, self._reach.files))
        )
        self._suspect_constants = self._constants_in_directives()
        self._preprocessed: dict[Request, Preprocessed] = {}
        self._system_digest = functools.cache(file_digest)

    def refusal(self, target: Target) -> str | None:
        if Target(*target.capability) in self._known:
            return None
        name = f"{self._compiler.name} {self.toolchain.release}"
        return f"{name} compiles only for {', '.join(map(str, self._known))}"

    def fingerprint(self, target: Target) -> Hashable | None:
        texts = [self._preprocess(request) for request in self._requests(target)]
        return None if any(text.depends_on_target for text in texts) else tuple(t.digest for t in texts)

    def make(self, target: Target, shipped_for: Target) -> Made:
        requests = self._requests(target)
        results = (self._with_layouts(request, request is requests[0]) for request in requests)
        outputs, cached, layouts = zip(*results, strict=True)
        units = {
            r.source: chosen_for(shipped_for, each.ptx) for r, each in zip(requests, outputs, strict=True)
        }
        texts = [self._preprocess(request) for request in requests]
        clock_readers = [
            f"{name} uses __DATE__ or __TIME__, so two builds may differ."
            for name in sorted({name for text in texts for name in text.project_files})
            if _reads_the_clock(self._tree.text(name))
        ]
        ptx = link(units) if len(units) > 1 else units[requests[0].source]
        return Made(
            body=read_body(ptx, splits_off_lines=self._has_line_table),
            kernels=[kernel for text in texts for kernel in text.kernels],
            log="\n\n".join(filter(None, [*(warnings_in(output.log) for output in outputs), *clock_readers])),
            int64_type=outputs[0].int64_type,
            was_cached=all(cached),
            thresholds={arch for output in outputs for arch in thresholds(output.ptx)},
            layouts={name: fields for each in layouts for name, fields in each.items()},
        )

    def _constants_in_directives(self) -> list[str]:
        """Those that the preprocessor might test, and that no define of the same name gives a value."""
        options = (word[2:].partition("=") for word in self._spec.options.compiler if word.startswith("-D"))
        defines = {name: text for name, _, text in options} | dict(self._spec.defines)
        words = self._tree.words_in_directives(self._reach.files)
        words.update(re.split(r"\W", " ".join(defines.values())))
        return sorted(words & (self._spec.constants.keys() - defines.keys()))

    def _requests(self, target: Target) -> list[Request]:
        spec = self._spec
        defines = {name: "1" for library in self._libraries for name in library.defines} | dict(spec.defines)
        options = (*spec.options.compiler, *(f"-D{name}={text}" for name, text in defines.items()))
        options += (line_tables.OPTION,) * self._has_line_table
        folders = tuple(dict.fromkeys(folder for library in self._libraries for folder in library.folders))
        include, is_linked = tuple(self._tree.include), len(spec.sources) > 1
        names = map(self._tree.name_of, spec.sources)
        return [Request(name, target, options, include, folders, is_linked) for name in names]

    def _inputs(self, request: Request) -> list[object]:
        """What a tool's output depends on besides the sources. It has no path of this machine."""
        settings = request.source, str(request.target), request.options, request.include, request.relocatable
        return [self._compiler.identity, [library.identity for library in self._libraries], settings]

    def _preprocess(self, request: Request) -> Preprocessed:
        def run() -> bytes:
            try:
                text = self._compiler.preprocess(request)
            except Rejected as error:
                raise BuildError(explain(str(error), request.options, self._spec)) from None
            result = read_preprocessed(
                text, [*self.toolchain.include, *request.libraries], with_structs=self._spec.layouts
            )
            if request.source not in result.project_files:
                raise BuildError(
                    f"{self._compiler.name}'s preprocessed text has no line marker for {request.source}, so "
                    "the build cannot tell what it read. Remove from `options` whatever changes that text."
                )
            strays = [name for name in result.project_files if name not in self._reach.files]
            if strays := strays + ([] if self._compiler.reads_system_headers else result.other_files):
                raise stray_error(strays[0])
            refuse_unknown_letters(text, {name: self._tree.text(name) for name in result.project_files})
            for name in self._suspect_constants:
                refuse_tested_constant(name, text, self._compiler, request)
            return self._system_digests(result) + b"\n" + result.to_bytes()

        def is_current(entry: bytes) -> bool:
            """The host's headers and ours are in no key: only the preprocessor knows which it reads."""
            recorded, _, result = entry.partition(b"\n")
            return recorded == self._system_digests(Preprocessed.from_bytes(result))

        if request not in self._preprocessed:
            inputs = [
                "preprocess",
                _CACHE_FORMAT,
                sorted(own_headers()),
                self._reach.digest,
                self._suspect_constants,
                self._spec.layouts,
            ]
            entry = self._cache.get([*inputs, *self._inputs(request)], run, is_current)
            self._preprocessed[request] = Preprocessed.from_bytes(entry.partition(b"\n")[2])
        return self._preprocessed[request]

    def _system_digests(self, text: Preprocessed) -> bytes:
        return json.dumps([*map(self._system_digest, text.other_files), *_own_digests(text)]).encode()

    def _with_layouts(
        self, request: Request, instantiates: bool
    ) -> tuple[Output, bool, dict[str, tuple[Field, ...]]]:
        """Only a compile tells which instances of a template the kernels take, so those cost another."""
        text = self._preprocess(request)
        layouts = Layouts(text.structs)
        output, was_cached = self._compile(
            request, instantiates, layouts.probes(layouts.expected(text.kernels))
        )
        if not text.structs:
            return output, was_cached, {}
        with reading_compiled(output.ptx) as module:
            answers, kernels = read_answers(module), signatures(module)
        found = layouts.read(answers.layouts)
        taken = {
            declared.type
            for symbol, parameters in kernels.items()
            for declared in source_parameters(symbol, len(parameters), answers.types.get(symbol), ())
        }
        if missed := sorted(filter(layouts.is_open, taken - found.keys())):
            second, _ = self._compile(request, False, layouts.probes(missed))
            with reading_compiled(second.ptx) as module:
                found |= layouts.read(read_answers(module).layouts)
        return output, was_cached, found

    def _compile(self, request: Request, instantiates: bool, layouts: str) -> tuple[Output, bool]:
        """The output, and whether it came from the cache. A failure is not cached."""
        text = self._preprocess(request)
        instances = instance_probes(self._spec.instantiate if instantiates else {})
        types = type_probes(text.kernels)
        was_cached = True

        def run() -> bytes:
            nonlocal was_cached
            was_cached = False
            try:
                return json.dumps(self._compile_with_probes(request, instances, types, layouts)).encode()
            except Rejected as error:
                raise BuildError(explain(str(error), request.options, self._spec)) from None

        # The files that were read count as well as the text, for the lines and columns in messages.
        inputs: list[object] = [
            "compile",
            text.digest,
            self._tree.digest_of(text.project_files),
            instances,
            types + layouts,
        ]
        inputs.append(_own_digests(text))  # an instance or a second attempt uses parts that the text lacks
        return Output(*json.loads(self._cache.get([*inputs, *self._inputs(request)], run))), was_cached

    def _compile_with_probes(self, request: Request, instances: str, types: str, layouts: str) -> Output:
        try:
            if layouts:
                return self._compiler.compile(request, instances + types + layouts)
        except Rejected as error:
            # For example, a macro has the name of a field.
            if LAYOUT_PROBES not in str(error) and TYPE_PROBES not in str(error):
                raise
        try:
            return self._compiler.compile(request, instances + types)
        except Rejected as error:
            if TYPE_PROBES not in str(error):
                raise
        # For example, a host function overloads a kernel's name. The kernels then go without types.
        return self._compiler.compile(request, instances)


def _own_digests(text: Preprocessed) -> list[str]:
    """nvcc reads a copy of ptxwheel.cuh, so that one always counts."""
    return [own_headers()[name] for name in ("ptxwheel.cuh", *text.own_headers)]


@functools.lru_cache(maxsize=1024)
def _reads_the_clock(text: str) -> bool:
    return bool(re.search(r"__(?:DATE|TIME|TIMESTAMP)__", text))
