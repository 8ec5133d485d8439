"""How each type of element, and each operator on it, is put to the library.

NumPy and PyTorch give their types the same names, so one table serves both.
"""

from typing import Literal, NamedTuple

Op = Literal["sum", "prod", "max", "min", "avg", "and", "or", "xor"]
"""How a reduction combines elements. The last three are bitwise."""

# The values of ncclRedOp_t and ncclDataType_t.
_BITWISE = {"and": 0x7000_0000, "or": 0x7000_0001, "xor": 0x7000_0002}
_OPS = {"sum": 0, "prod": 1, "max": 2, "min": 3, "avg": 4} | _BITWISE
_INTEGERS = {"int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5}
_FLOATS = {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9, "float8_e4m3fn": 10, "float8_e5m2": 11}
_NATIVE = _INTEGERS | _FLOATS

_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ON_BOOLS = {"sum": "max", "prod": "min", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}


class Encoding(NamedTuple):
    """One of the caller's elements as ``width`` of the library's."""

    data_type: int
    width: int = 1
    op: int = 0
    widened: bool = False
    """The library has no such type, and reduces a copy in int32."""


def encode(name: str, size: int, op: Op | None) -> Encoding:
    """The encoding of elements of ``size`` bytes that are reduced with ``op``, or else only moved."""
    if op is None:
        return Encoding(_NATIVE[name]) if name in _NATIVE else Encoding(_NATIVE["uint8"], width=size)
    if op not in _OPS:
        raise ValueError(f"the operator is {op!r}; it must be one of {', '.join(map(repr, _OPS))}")
    if name in _INTEGERS or (name in _FLOATS and op not in _BITWISE):
        return Encoding(_NATIVE[name], op=_OPS[op])
    if name in ("int16", "uint16"):
        return Encoding(_NATIVE["int32"], op=_OPS[op], widened=True)
    if name == "bool" and op in _ON_BOOLS:
        return Encoding(_NATIVE["uint8"], op=_OPS[_ON_BOOLS[op]])
    if name in _COMPLEX_PARTS and op in ("sum", "avg"):
        return Encoding(_NATIVE[_COMPLEX_PARTS[name]], width=2, op=_OPS[op])
    raise TypeError(f"cannot reduce {name} with {op!r}")
