"""Attention on Vulkan. The checks, the plan and the parameter blocks are those of the PTX kernels.

`tiles` says how the shaders can be specialised, `planner` chooses among those, and `functions` launches them.
"""
