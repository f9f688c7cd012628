"""Chooses a call's tile, splits and schedule. Everything here is pure: it touches no device and no file."""
