"""Makes the compiler's log short, and says what to do about it."""

import re
from collections.abc import Iterable

from ptxwheel_build.config.kernel_spec import ModuleSpec
from ptxwheel_build.config.text import UNKNOWN_LETTER

_MOST_MESSAGES = 10
_NOISE = (
    r"(?:/|\w:[/\\]).*\(\d+\): warning.*(\n.+)*",  # in headers outside the project, which no author can mend
    r"ptxwheel-type-probes\(\d+\): warning.*(\n.+)*",
    r"nvrtc: warning: Architectures prior to .*",  # the compiler is pinned
    r"Remark: The warnings can be suppressed .*",
)
_MISSING_HEADER = r"""open source file "(.+?)"|fatal error: '?(.+?)(?:: No such file|' file not found)"""
_USE_NVCC = 'set `compiler = "nvcc"` in kernel.toml'
_HOST_CODE = (
    f"NVRTC compiles device code only. To build a file with host code as it is, {_USE_NVCC}. "
    "Otherwise move host functions and variables, <<<...>>> launches, bindings and host headers out of the "
    "kernel's folder, or put them under `#ifndef __CUDACC_RTC__`; Python launches the kernel. If the GPU is "
    "to call the function, mark it __device__."
)
_HOST_ERRORS = (
    r"host (function|variable)|__host__ function|execution space annotations|a __global__ function call"
    r"|kernel launch from|identifier \"cuda[A-Z]\w+\" is undefined"
)
# Headers that a distribution brings: its name for nvcc, and for NVRTC if NVRTC can compile them.
_LIBRARIES = {
    r"cute/|cutlass/": ("nvidia-cutlass", "nvidia-cutlass"),
    r"curand_": ("nvidia-curand", "nvidia-curand-cu12"),
    r"curand": ("nvidia-curand", None),
    r"cublas": ("nvidia-cublas", None),
    r"cufft": ("nvidia-cufft", None),
    r"cusparse": ("nvidia-cusparse", None),
    r"cusolver": ("nvidia-cusolver", None),
    r"cudnn_frontend": ("nvidia-cudnn-frontend", None),
    r"cudnn": ("nvidia-cudnn-cu13", None),
    r"nccl": ("nvidia-nccl-cu13", None),
    r"npp": ("nvidia-npp", None),
    r"nvjpeg": ("nvidia-nvjpeg", None),
    r"nvml": ("nvidia-nvml-dev", None),
    r"nvrtc": ("nvidia-cuda-nvrtc", None),
    r"nvtx3/": ("nvidia-nvtx", None),
    r"cuda_profiler_api|cudaProfiler": ("nvidia-cuda-profiler-api", None),
    r"torch/|ATen/|c10/": ("torch", None),
    r"pybind11/": ("pybind11", None),
}
# A name without a suffix is taken for a header of the C++ library.
_HOST_HEADER = r"\w+|sys/.*|(Python|unistd|time|pthread|omp|ctype|errno|fcntl|memory|malloc|signal|stdarg)\.h"
_STANDARD_NAMES = {
    "cstdint": r"u?int(8|16|32|64|ptr|max)_t",
    "algorithm": r"std::(min|max|clamp)",
    "limits": r"std::numeric_limits",
    "type_traits": r"std::(is_\w+|enable_if\w*|conditional\w*|(remove|add)_\w+|make_\w*signed\w*)",
    "utility": r"std::(swap|pair|make_pair|declval|\w+_sequence)",
    "cmath": r"std::(sqrt|exp|log|pow|abs|fabs|fmax|fmin|isnan|isinf|floor|ceil|tanh)",
    "cfloat": r"(FLT|DBL)_(MIN|MAX|EPSILON)",
    "climits": r"U?(INT|LONG|LLONG)_(MIN|MAX)",
    "array": r"std::array",
    "tuple": r"std::(tuple|tie|make_tuple)",
}


def warnings_in(log: str) -> str:
    return "\n\n".join(_first_messages(log))


def explain(log: str, options: Iterable[str], module: ModuleSpec) -> str:
    """The first messages of a failed compile, errors before warnings, then a remedy where one is known."""
    messages = _first_messages(log) or [log]
    advice = _clashing_define(messages[0], options) or _advice(messages, module)
    return "\n\n".join([*messages, advice]).strip()


def _first_messages(log: str) -> list[str]:
    quiet = re.sub(rf"(?m)^(?:{'|'.join(_NOISE)})\n*", "", log).strip()
    messages = sorted(filter(None, quiet.split("\n\n")), key=lambda message: "): warning" in message)
    if len(messages) > _MOST_MESSAGES:
        messages[_MOST_MESSAGES:] = [f"... and {len(messages) - _MOST_MESSAGES} more messages"]
    return messages


def _advice(messages: list[str], module: ModuleSpec) -> str:
    """The order matters: an unknown type also makes a kernel look like a host variable."""
    log = "\n\n".join(message for message in messages if "): warning" not in message)
    if UNKNOWN_LETTER in "".join(re.findall(r"(?m)^\S.*error.*", log)):
        return "That file is not in UTF-8, so the build cannot tell which letters it has. Save it as UTF-8."
    if missing := re.findall(_MISSING_HEADER, log):
        return " ".join(dict.fromkeys(_header_advice("".join(name), module, log) for name in missing))
    if header := next(filter(None, map(_standard_header_for, log.split("\n\n"))), None):
        return f"Add #include <{header}>."
    if log.startswith("instantiate."):
        return "Correct that entry of `instantiate` in kernel.toml. It names one kernel as C++ would."
    if re.search(r"nvrtc: error:|nvcc fatal +: (Unknown|Value|redefinition)", log):
        return f"Correct `options` in kernel.toml. They are {module.compiler}'s."
    if re.search(r"unsupported (GNU|clang) version", log):
        return "Name an older host compiler with NVCC_CCBIN."
    if re.search(
        r"kernel launch from __device__|calling a __global__ function.* from a __(global|device)__", log
    ):
        return "A kernel in a PTX wheel cannot launch another kernel. Launch each from Python."
    if re.search(r'overloaded function "atomic\w+".*\n.*\((u?int64_t|size_t|(unsigned )?long) \*', log):
        return "int64_t is `long`, and atomics take `long long` or its unsigned form. Cast the pointer."
    if module.compiler == "nvcc":
        return ""
    if re.search(
        r"cannot be specialized in the current scope|partial specialization .* in the namespace", log
    ):
        return (
            "Under NVRTC, std:: has libcu++'s templates. Specialise one from outside any namespace, as in "
            f"`template <> struct std::is_signed<T>`, or {_USE_NVCC}."
        )
    if '"complex" is ambiguous' in log:
        return "Under NVRTC, `using namespace std` brings in libcu++'s complex too. Write std::complex."
    if re.search(_HOST_ERRORS, log):
        return _HOST_CODE
    if re.match(r"/|\w:[/\\]", log):
        return f"NVRTC may be unable to compile that library header. If nvcc can, {_USE_NVCC}."
    return ""


def _header_advice(name: str, module: ModuleSpec, log: str) -> str:
    for pattern, (for_nvcc, for_nvrtc) in _LIBRARIES.items():
        library = for_nvrtc if module.compiler == "nvrtc" and for_nvrtc else for_nvcc
        needs_nvcc = module.compiler == "nvrtc" and not for_nvrtc
        if re.match(pattern, name) and (needs_nvcc or library not in module.headers):
            return (
                f'{name} comes with {library}. Add "{library}" to [build-system] requires in pyproject.toml, '
                f'and `headers = ["{library}"]` to kernel.toml.'
                + (f" It is host code, so also {_USE_NVCC}." if needs_nvcc else "")
            )
    if module.compiler == "nvcc" and re.match(r"mpi\.h|(GL|GLES\d|GLFW|EGL|X11|vulkan)/", name):
        return (
            f"{name} is a header of the host. Install the system package that has it, or guard the #include."
        )
    if name.startswith(("c10/cuda/", "ATen/cuda/")):
        return f"{name} comes only with a CUDA build of torch. Require one in [build-system] requires."
    is_wanted_by_a_library = re.search(rf'(?m)^(/|\w:[/\\]).*"{re.escape(name)}"', log)
    if module.compiler == "nvrtc" and (re.fullmatch(_HOST_HEADER, name) or is_wanted_by_a_library):
        return _HOST_CODE + " Parts of the C++ library that work on a GPU are in <cuda/std/...>."
    return (
        "A header is found beside the file that includes it, in the `include` folders of kernel.toml, among "
        "CUDA's, or in a distribution that kernel.toml lists under `headers`. It must not be outside the "
        "project."
    )


def _standard_header_for(message: str) -> str | None:
    """nvcc gets many standard headers by way of others, so a source may use them without including them."""
    unknown = re.findall(r'identifier "(\w+)" is undefined', message)
    if re.search(r'namespace "std" has no member|name followed by "::" must be', message):
        members = re.findall(r'has no member "(\w+)"', message) or re.findall(r"std::(\w+)", message)
        unknown = [f"std::{name}" for name in members] + members
    headers = (h for name in unknown for h, pattern in _STANDARD_NAMES.items() if re.fullmatch(pattern, name))
    return next(headers, None)


def _clashing_define(message: str, options: Iterable[str]) -> str | None:
    if match := re.match(r"(?:__nv_nvrtc_builtin_header|.*nvidia.\w+.(?:bin.*)?include).*\n(.*)", message):
        for name in re.findall(r"(?m)^-D(\w+)", "\n".join(options)):
            if re.search(rf"\b{name}\b", match[1]):
                return f"The define {name} replaces a name in CUDA's own headers. Give it a longer one."
    return None
