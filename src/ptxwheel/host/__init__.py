"""Extensions with host code: the Python side of the runtime that the build links into each.

docs/extensions.md is the manual, and docs/internals/extensions.md explains the design.
"""
