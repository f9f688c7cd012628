"""Runs of fields in a kernel's parameter block, which can be packed apart and then joined."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

# Field types, as `struct` formats.
ADDRESS, INT32, UINT32, INT64, FLOAT32 = "Q", "i", "I", "q", "f"


class Section:
    """Each group is a type and the names of its fields. A type of several values takes a tuple.

    `pack_in_order` takes every value by position, with tuples flattened, and is the quick way.
    """

    def __init__(self, *groups: tuple[str, str]) -> None:
        self.types = {name: kind for kind, names in groups for name in names.split()}
        layout = struct.Struct("<" + "".join(self.types.values()))
        self.size, self.pack_in_order = layout.size, layout.pack

    def pack(self, **values: Any) -> bytes:
        if values.keys() != self.types.keys():
            raise TypeError(f"Fields missing or unknown: {sorted(values.keys() ^ self.types.keys())}")
        flat = []
        for name, kind in self.types.items():
            if len(kind) == 1:
                flat.append(values[name])
            else:
                flat += values[name]
        return self.pack_in_order(*flat)

    @property
    def places(self) -> Mapping[str, int]:
        """Each field's number, counting from 0."""
        return {name: place for place, name in enumerate(self.types)}


class ParameterBlock:
    """The sections of one struct, in order. The struct has no gaps between its fields."""

    def __init__(self, struct_name: str, *sections: Section) -> None:
        self.struct_name, self.sections = struct_name, sections
        used = sum(section.size for section in sections)
        self.padding = bytes(-used % 8)  # up to the alignment of an address
        self.size = used + len(self.padding)

    def fields(self) -> Iterator[tuple[str, int, int]]:
        """The name, offset and size of each field."""
        offset = 0
        for section in self.sections:
            for name, kind in section.types.items():
                size = struct.calcsize("<" + kind)
                yield name, offset, size
                offset += size
