"""Checks arguments before anything is launched, and describes them in plain Python values.

`call` checks what stays the same from one token to the next. `keys` and `mask_layout` check what changes
as a cache grows, and are written for speed because they run for every new length.
"""
