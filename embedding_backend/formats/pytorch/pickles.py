"""An unpickler that runs nothing: each class, function and object becomes an inert stand-in."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any


class StandIn:
    """What a pickle says of an object: its class's or function's name, and what that was given."""

    name: str
    arguments: tuple[Any, ...]
    is_result: bool  # whether code would have computed it from the arguments
    state: Any
    items: dict[Any, Any]  # if it is a kind of dict
    elements: list[Any]  # if it is a kind of list or set

    def __new__(cls: Any, *arguments: Any, **_: Any) -> "StandIn":
        """Stand in for a new object. The unpickler passes the stand-in of its class as `cls`."""
        return stand_in(cls.name, arguments)

    def __call__(self, *arguments: Any) -> "StandIn":
        if self.name in ("copyreg._reconstructor", "copy_reg._reconstructor"):  # protocol 1's `new`
            kind, _, content = arguments
            return stand_in(kind.name, content if isinstance(content, tuple) else (content,))
        return stand_in(self.name, arguments, is_result=True)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)

    def append(self, element: Any) -> None:
        self.elements.append(element)

    add = append

    @property
    def short_name(self) -> str:
        """The name without its module, which libraries change between releases."""
        return self.name.rpartition(".")[2]

    @property
    def attributes(self) -> dict[Any, Any]:
        """The object's attributes, from its `__dict__` and its slots."""
        parts = self.state if isinstance(self.state, tuple) else (self.state,)
        return {key: part[key] for part in parts if isinstance(part, dict) for key in part}


def stand_in(name: str, arguments: tuple[Any, ...] = (), is_result: bool = False) -> StandIn:
    made = object.__new__(StandIn)
    made.name, made.arguments, made.is_result = name, arguments, is_result
    made.state, made.items, made.elements = None, {}, []
    return made


# The unpickler written in C would insist that a class's stand-in be a real class.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> StandIn:
        return stand_in(f"{module}.{name}")


def unpickle(file: IO[bytes], persistent: Callable[[Any], Any] = lambda key: key) -> Any:
    """Read one pickle. `persistent` gives the objects that are stored outside it.

    A damaged pickle may raise any exception.
    """
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.persistent_load = persistent  # type: ignore[method-assign,assignment]
    return unpickler.load()


def mapping(value: Any) -> dict[Any, Any]:
    """Return the items of a dict, or of the stand-in for any kind of dict."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, StandIn):
        return {}
    first = value.arguments[0] if value.arguments else None
    if value.name == "collections.OrderedDict" and isinstance(first, list):  # from Python 2
        return dict(first)
    return first if isinstance(first, dict) and not value.is_result else value.items


def integers(value: Any) -> tuple[int, ...]:
    """Return the numbers of a list, a tuple or a torch.Size."""
    return tuple(map(int, value.arguments[0] if isinstance(value, StandIn) else value))
