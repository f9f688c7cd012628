"""Turns FlexAttention's `BlockMask` into a sparse prepared mask. Importing this imports torch's compiler."""
