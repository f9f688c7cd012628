"""Attention on Vulkan: its speed beside ggml, and what the compilers of real GPUs make of it."""

# The drivers' own caches would hide a first compile.
WITHOUT_DRIVER_CACHES = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}
