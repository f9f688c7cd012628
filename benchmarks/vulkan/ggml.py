"""ggml's Vulkan attention, called through ctypes as llama.cpp calls it: fp32 queries, sums and output."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

_TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 8}
_SUMS_IN_FP32 = 10
_CONTEXT_BYTES = 4 << 20


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, and then the parameters'.
_FUNCTIONS = {
    "init": (c_void_p, _InitParameters),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "flash_attn_ext_set_prec": (None, c_void_p, c_int),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_vk_init": (c_void_p, c_size_t),
    "backend_vk_get_device_description": (None, c_int, c_char_p, c_size_t),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "free": (None, c_void_p),
}


def find_library(prefix):
    """In an installation of llama.cpp, such as a conda environment."""
    names = ("lib/libggml-vulkan.so", "lib/libggml-vulkan.dylib", "libggml-vulkan.so")
    return next((path for name in names if (path := Path(prefix, name)).exists()), None)


class Ggml:
    """One case at a time, with its tensors on the device."""

    def __init__(self, library, index, is_software):
        os.environ["GGML_VK_VISIBLE_DEVICES"] = str(index)
        if is_software:  # its matrix shaders assume shapes that lavapipe lacks
            os.environ |= {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
        self._library = ctypes.CDLL(str(library))
        self._backend = self._buffer = None

    def _call(self, name, *arguments):
        function = getattr(self._library, f"ggml_{name}")
        function.restype, *function.argtypes = _FUNCTIONS[name]
        return function(*arguments)

    def open(self):
        """Returns the device's name."""
        self._backend = self._call("backend_vk_init", 0)
        name = ctypes.create_string_buffer(256)
        self._call("backend_vk_get_device_description", 0, name, len(name))
        return name.value.decode()

    def prepare(self, case, q, k, v):
        if self._buffer:
            self._call("backend_buffer_free", self._buffer)
            self._call("free", self._context)
        self._context = context = self._call("init", _InitParameters(_CONTEXT_BYTES, None, True))
        self._shape, contents = q.shape, {}

        def tensor(array, kind, *sizes):
            made = self._call("new_tensor_4d", context, _TYPES[kind], *sizes)
            contents[made] = np.ascontiguousarray(array)
            return made

        def by_heads(array, kind):
            batch, tokens, heads, _ = array.shape
            stored = tensor(array, kind, case.head_size, heads, tokens, batch)
            return self._call("permute", context, stored, 0, 2, 1, 3)

        mask = None
        if (visible := case.visible()) is not None:
            bias = np.where(visible, np.float16(0), np.float16("-inf"))
            mask = tensor(bias, "float16", case.keys, case.queries, 1, 1)
        cache = [by_heads(each, case.kv_format or "float16") for each in (k, v)]
        queries, scale = by_heads(q.astype(np.float32), "float32"), case.head_size**-0.5
        self._output = self._call("flash_attn_ext", context, queries, *cache, mask, scale, 0, 0)
        self._call("flash_attn_ext_set_prec", self._output, _SUMS_IN_FP32)
        if not self._call("backend_supports_op", self._backend, self._output):
            raise RuntimeError(f"ggml has no attention for {case.name} on this device")
        self._graph = self._call("new_graph", context)
        self._call("build_forward_expand", self._graph, self._output)
        self._buffer = self._call("backend_alloc_ctx_tensors", context, self._backend)
        for made, array in contents.items():
            self._call("backend_tensor_set", made, array.ctypes.data, 0, array.nbytes)

    def run(self):
        """Returns once the device has finished."""
        if status := self._call("backend_graph_compute", self._backend, self._graph):
            raise RuntimeError(f"ggml failed with status {status}")

    def result(self):
        out = np.empty(self._shape, np.float32)
        self._call("backend_tensor_get", self._output, out.ctypes.data, 0, out.nbytes)
        return out
