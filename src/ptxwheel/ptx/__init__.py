"""The one place that reads PTX, for the build backend, the loader and the CPU device.

`tokens`, `operands`, `declarations`, `statements` and `module` are the parser, from the bottom up. The other
files answer a question about a parsed module, or edit it. Each call takes time that is linear in the text.

Nothing is imported here, because a load from the cache needs only `signatures`.
"""
