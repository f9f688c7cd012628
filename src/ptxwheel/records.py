"""Immutable records, without `dataclasses`, whose import would be a quarter of a cached start."""

from typing import Any, ClassVar, Self, dataclass_transform


@dataclass_transform(frozen_default=True)
class Record:
    """Like a frozen dataclass. The fields are the subclass's annotations."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(dict.fromkeys((*cls._fields, *cls.__annotations__)))

    def __init__(self, *values: object, **named: object) -> None:
        given = dict(zip(self._fields, values, strict=False), **named)
        if len(given) < len(values) + len(named) or given.keys() - self._fields:
            raise TypeError(f"{type(self).__name__} takes {', '.join(self._fields)}, each once")
        for name in self._fields:
            if name not in given and not hasattr(self, name):
                raise TypeError(f"{type(self).__name__} needs {name}")
            vars(self)[name] = given[name] if name in given else getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A {type(self).__name__} cannot be changed")

    def __setstate__(self, state: list[object] | dict[str, object]) -> None:
        """A pickle of a dataclass with slots holds a list."""
        if isinstance(state, dict):
            vars(self).update(state)
        else:
            Record.__init__(self, *state)

    def __eq__(self, other: object) -> bool:
        return self.values() == other.values() if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.values())

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._fields)
        return f"{type(self).__name__}({fields})"

    def values(self) -> tuple[Any, ...]:
        return tuple(map(vars(self).get, self._fields))

    def replace(self, **changes: object) -> Self:
        return type(self)(**dict(zip(self._fields, self.values(), strict=True), **changes))
