"""Makes the compiler's log short, and says what to do about it."""

import re
from collections.abc import Iterable

_MOST_MESSAGES = 10
_NOISE = (
    r".*nvidia.\w+.include.*\(\d+\): warning.*(\n.+)*",  # in the toolkit's headers, which no author can mend
    r"nvrtc: warning: Architectures prior to .*",  # the compiler is pinned
    r"Remark: The warnings can be suppressed .*",
)
_HOST_CODE = (
    "A module holds device code only. Move host functions and variables, <<<...>>> launches, bindings and "
    "host headers to a file outside the kernel's folder, or put them under `#ifndef __CUDACC_RTC__`; Python "
    "launches the kernel. If the GPU is to call the function, mark it __device__."
)
# The first that matches is given. An unknown type also makes a kernel look like a host variable.
_ADVICE = {
    r'identifier "u?int\d+_t" is undefined': "Add #include <cstdint>.",
    r"host (function|variable)|__host__ function|execution space annotations|a __global__ function call"
    r"|kernel launch from": _HOST_CODE,
    r'open source file "(torch/|ATen/|c10/|pybind11/|Python\.h|thrust/(device|host)_vector|unistd\.h|sys/|'
    r'(iostream|[fs]stream|vector|string|(unordered_)?(map|set)|memory|chrono|random|thread)"'
    r"|stdexcept)": _HOST_CODE,
    r"open source file": (
        "A header is found beside the file that includes it, in the `include` folders of kernel.toml, or "
        "among CUDA's. For more of the C++ library, include <cuda/std/...>."
    ),
    r"nvrtc: error:": "Correct `options` in kernel.toml. They are NVRTC's.",
}


def without_noise(log: str) -> str:
    return re.sub(rf"(?m)^(?:{'|'.join(_NOISE)})\n*", "", log).strip()


def explain(log: str, options: Iterable[str]) -> str:
    """The first messages of a failed compile, errors before warnings, then a remedy where one is known."""
    messages = sorted(log.split("\n\n"), key=lambda message: "): warning" in message)
    if len(messages) > _MOST_MESSAGES:
        messages[_MOST_MESSAGES:] = [f"... and {len(messages) - _MOST_MESSAGES} more messages"]
    advice = _clashing_define(messages[0], options) or next(
        (text for pattern, text in _ADVICE.items() if re.search(pattern, log)), ""
    )
    return "\n\n".join([*messages, advice]).strip()


def _clashing_define(message: str, options: Iterable[str]) -> str | None:
    if match := re.match(r"(?:__nv_nvrtc_builtin_header|.*nvidia.\w+.include).*\n(.*)", message):
        for name in re.findall(r"(?m)^-D(\w+)", "\n".join(options)):
            if re.search(rf"\b{name}\b", match[1]):
                return f"The define {name} replaces a name in CUDA's own headers. Give it a longer one."
    return None
