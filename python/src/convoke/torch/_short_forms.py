"""The short forms of a group's methods, such as ``group.broadcast(tensor, root)``.

PyTorch has them as overloads in C++, which a method in Python hides.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from torch import Tensor

from ._tracing import untraced

_Result = TypeVar("_Result")

# The field of the options that each parameter of a short form stands for.
_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


def short_form(
    options_type: type, *depths: int, takes: tuple[str, ...] = ()
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Lets a method whose last parameter is its options do without them.

    ``depths`` has, for each other parameter, the number of lists around its tensors; a short form may have
    one fewer. ``takes`` names what follows them in a short form, before the timeout. The method is also
    untraced.
    """

    def decorate(method: Callable[..., _Result]) -> Callable[..., _Result]:
        @wraps(method)
        def either_form(self: object, *given: Any, **named: Any) -> _Result:
            if given and isinstance(given[-1], options_type):
                return method(self, *given)
            options = named.pop("opts", None) or options_type()
            if len(given) > len(depths) + len(takes) + 1:
                raise TypeError(f"{method.__name__} got too many arguments")
            named.update(zip((*takes, "timeout"), given[len(depths) :], strict=False))
            for name, field in _FIELDS.items():
                if (value := named.pop(name, None)) is not None:
                    setattr(options, field, value)
            # The names differ between the overloads, but tensors come before sizes, and outputs before
            # inputs.
            names = sorted(named, key=lambda name: ("split" in name, "input" in name))
            values = [*given[: len(depths)], *map(named.get, names)]
            if len(values) != len(depths):
                raise TypeError(f"{method.__name__} needs {len(depths)} arguments before its options")
            return method(self, *map(_nested, values, depths), options)

        return untraced(either_form)

    return decorate


def _nested(value: Any, depth: int) -> Any:
    is_short = (
        isinstance(value, Tensor)
        if depth == 1
        else depth == 2 and bool(value) and isinstance(value[0], Tensor)
    )
    return [value] if is_short else value
