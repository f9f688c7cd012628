"""A bundle of format 1."""

from pathlib import Path

FORMAT_1 = Path(__file__).with_name("format_1.hex")


def frozen():
    return bytes.fromhex("".join(line for line in FORMAT_1.read_text().splitlines() if line[0] != "#"))
