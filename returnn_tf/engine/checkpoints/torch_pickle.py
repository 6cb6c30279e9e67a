"""The pickle inside a `.pt` file, read as data and written without PyTorch.

The reader follows the pickle's instructions itself, and can only build plain values and descriptions of tensors. It
imports nothing and calls nothing that the file names: any other object becomes an `Opaque`.
"""

from __future__ import annotations

import dataclasses
import pickle
import pickletools
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

__all__ = ["Opaque", "Storage", "TensorView", "dumps", "loads"]

MAX_INSTRUCTIONS = 5_000_000
"""A tensor takes about 30."""
MAX_NAME_LENGTH = 256

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE
    SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8""".split()  # noqa: SIM905
)
_REBUILD_TENSOR = "torch._utils._rebuild_tensor_v2"
_REBUILD_PARAMETER = "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """A class or function that the file names, or an object that it would have made with that."""

    name: str


@dataclasses.dataclass(frozen=True)
class Storage:
    """`size` values in the archive's member `data/<key>`. `kind` names their type, as "FloatStorage" does."""

    kind: str
    key: str
    size: int


@dataclasses.dataclass(frozen=True)
class TensorView:
    """Where a tensor's values lie in a storage. `offset` and `strides` count values."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def loads(data: bytes) -> Any:
    """The dicts, lists, tuples, numbers, strings and `TensorView`s of a pickle. Raises ValueError for a bad one."""
    machine = _Machine()
    try:
        for count, (instruction, argument, _) in enumerate(pickletools.genops(data)):
            if count > MAX_INSTRUCTIONS:
                raise ValueError(f"its pickle has more than {MAX_INSTRUCTIONS:,} instructions")
            machine.follow(instruction.name, argument)
        (result,) = machine.stack
    except (LookupError, TypeError, AttributeError, OverflowError, MemoryError) as error:
        raise ValueError("its pickle is malformed") from error
    return result


class _Machine:
    """Pickle's stack machine, without the means to run anything."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def follow(self, instruction: str, argument: Any) -> None:
        match instruction:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._below_marks.append(self.stack)
                self.stack = []
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "POP" | "BUILD":  # An object's attributes, such as the `_metadata` of a state dict, are not needed.
                self.stack.pop()
            case "POP_MARK":
                self._marked()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._top(1) if instruction == "APPEND" else self._marked()
                if not isinstance(self.stack[-1], Opaque):
                    self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._top(2) if instruction == "SETITEM" else self._marked()
                if not isinstance(self.stack[-1], Opaque):
                    self.stack[-1].update(_entries(items))
            case _:
                value = self._value(instruction, argument)
                self.stack.append(value)

    def _value(self, instruction: str, argument: Any) -> Any:
        if instruction in _LITERALS:
            return argument
        if instruction in _CONSTANTS:
            return _CONSTANTS[instruction]
        match instruction:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "TUPLE" | "FROZENSET":
                return tuple(self._marked())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._top(int(instruction[-1])))
            case "GLOBAL":
                return _global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._top(2))
            case "REDUCE" | "NEWOBJ":
                return _result_of_call(*self._top(2))
            case "NEWOBJ_EX":
                return Opaque(self._top(3)[0].name)
            case "BINPERSID":
                return _storage(self.stack.pop())
        raise ValueError(f"its pickle has the instruction {instruction}, which PyTorch does not write")

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items


def _global(module: str, name: str) -> Opaque:
    """A pickle can join the same two strings any number of times, so they must be short."""
    if len(module) + len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"its pickle names a class or function of more than {MAX_NAME_LENGTH} characters")
    return Opaque(".".join([module, name]))


def _entries(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Other keys are left out: hashing a nest of tuples can take any time, and large numbers can be made to collide."""
    for key, value in zip(items[::2], items[1::2], strict=True):
        if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**32):
            yield key, value


def _storage(description: Any) -> Storage:
    match description:
        case ("storage", Opaque(name), str(key), _, int(size)) if size >= 0:
            return Storage(name.rpartition(".")[2], key, size)
    raise ValueError("its pickle refers to something other than a storage")


def _result_of_call(function: Opaque, arguments: Any) -> Any:
    match arguments:
        case () if function.name == "collections.OrderedDict":
            return {}
        case (TensorView() as tensor, *_) if function.name in _REBUILD_PARAMETER:
            return tensor
        case (Storage() as storage, offset, tuple(shape), tuple(strides), *_) if function.name == _REBUILD_TENSOR:
            if not len(shape) == len(strides) <= 32:
                raise ValueError("a tensor's shape and strides do not match, or have more than 32 axes")
            if not all(isinstance(number, int) and 0 <= number < 2**48 for number in (offset, *shape, *strides)):
                raise ValueError("a tensor has an impossible size, stride or offset")
            return TensorView(storage, offset, shape, strides)
    return Opaque(function.name)


def dumps(value: Any, store: Callable[[Any], TensorView]) -> bytes:
    """A pickle that `torch.load` takes with `weights_only=True`. `store` is given all that is no plain value."""
    return pickle.PROTO + b"\x02" + _dumped(value, store) + pickle.STOP


def _dumped(value: Any, store: Callable[[Any], TensorView]) -> bytes:
    def marked(items: Any) -> bytes:
        return pickle.MARK + b"".join(_dumped(item, store) for item in items)

    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int():
            return pickle.LONG1 + b"\x08" + struct.pack("<q", value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            return pickle.BINUNICODE + struct.pack("<I", len(text := value.encode())) + text
        case tuple():
            return marked(value) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + marked(value) + pickle.APPENDS
        case Mapping():
            return pickle.EMPTY_DICT + marked(item for entry in value.items() for item in entry) + pickle.SETITEMS
        case Opaque(name):
            module, _, attribute = name.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()
        case Storage(kind, key, size):
            return _dumped(("storage", Opaque(f"torch.{kind}"), key, "cpu", size), store) + pickle.BINPERSID
    view = store(value)
    no_hooks = _dumped(Opaque("collections.OrderedDict"), store) + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = marked([view.storage, view.offset, view.shape, view.strides, False]) + no_hooks + pickle.TUPLE
    return _dumped(Opaque(_REBUILD_TENSOR), store) + arguments + pickle.REDUCE
