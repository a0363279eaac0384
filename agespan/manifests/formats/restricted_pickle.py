"""Unpickle lists, tuples, bytes, numbers and NumPy arrays without running code or allocating unbounded memory."""

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any

# Dictionaries and sets are excluded: hashing a tuple that contains another twice, fifty levels deep, never ends.
_ALLOWED_OPCODE_NAMES = """
    PROTO FRAME STOP MARK POP POP_MARK GLOBAL STACK_GLOBAL REDUCE BUILD MEMOIZE PUT BINPUT LONG_BINPUT GET BINGET
    LONG_BINGET NONE NEWTRUE NEWFALSE INT BININT BININT1 BININT2 LONG LONG1 FLOAT BINFLOAT STRING BINSTRING
    SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINBYTES SHORT_BINBYTES BINBYTES8 EMPTY_LIST LIST APPEND APPENDS
    EMPTY_TUPLE TUPLE TUPLE1 TUPLE2 TUPLE3
"""
_MAX_DTYPE_TEXT_LENGTH = 8


def load_restricted_pickle(data: bytes, max_opcode_count: int) -> object:
    """Unpickle `data`, with a `PickledArray` in place of each NumPy array or scalar.

    Raise ValueError if it is corrupt, has an unsupported type or needs more than `max_opcode_count` instructions.
    Malformed arguments may also raise other exceptions, such as TypeError.
    """
    try:
        return _RestrictedUnpickler(data, max_opcode_count).load()
    except EOFError, IndexError, struct.error, pickle.UnpicklingError:
        raise ValueError("it is empty, truncated or corrupt.") from None


class PickledDtype:
    """Replaces `np.dtype`, whose unpickling does not validate its state."""

    def __init__(self, type_code: object, align: object = None, copy: object = None) -> None:
        """The parameters are those of `np.dtype`."""
        self.type_code = _decode_dtype_text(type_code)
        self.byte_order = "="

    def __setstate__(self, state: Any) -> None:
        self.byte_order = ">" if _decode_dtype_text(state[1]) == ">" else "<"


class PickledArray:
    """Replaces `np.ndarray`. It keeps the unvalidated pickled values, and allocates nothing for the declared `shape`.

    No method may be named `items`, or pickle would treat an instance as a dictionary of attributes to set.
    """

    def __init__(self, data: Any = None, dtype: Any = None, shape: Any = (), order: object = None) -> None:
        """The parameters are those of NumPy's `_frombuffer`. `data` is bytes, or a list for an array of objects."""
        self.data = data
        self.dtype = dtype
        self.shape = shape

    def __setstate__(self, state: Any) -> None:
        _version, self.shape, self.dtype, _is_fortran_order, self.data = state

    def is_flat(self) -> bool:
        """Return whether this is a scalar, a vector, a row or a column. Old OpenCV encodes an image as a column."""
        return len(self.shape) < 2 or (len(self.shape) == 2 and 1 in self.shape)


def _decode_dtype_text(value: object) -> str:
    """Return the start of `value` as text, or "" if it is not a string. Python 2 pickled strings as bytes."""
    if isinstance(value, bytes):
        return value[:_MAX_DTYPE_TEXT_LENGTH].decode("latin-1")
    if isinstance(value, str):
        return value[:_MAX_DTYPE_TEXT_LENGTH]
    return ""


class _BoundedMemo(dict[int, object]):
    """The unpickler's memo table. It rejects large indices, since they can be chosen so that their hashes collide."""

    def __init__(self, max_index: int) -> None:
        super().__init__()
        self._max_index = max_index

    def __setitem__(self, index: int, value: object) -> None:
        if index > self._max_index:
            raise ValueError(f"it is corrupt: a memo index exceeds {self._max_index:,}.")
        super().__setitem__(index, value)


class _OpcodeDispatch:
    """The unpickler's table of opcode handlers. It has only the allowed opcodes, and limits the number of lookups."""

    def __init__(self, max_opcode_count: int) -> None:
        all_handlers: Any = pickle._Unpickler.dispatch
        allowed_opcodes = [getattr(pickle, name)[0] for name in _ALLOWED_OPCODE_NAMES.split()]
        self._handlers = {opcode: all_handlers[opcode] for opcode in allowed_opcodes}
        # The standard handler of BYTEARRAY8 allocates the declared size before it reads.
        self._handlers[pickle.BYTEARRAY8[0]] = all_handlers[pickle.BINBYTES8[0]]
        self._max_opcode_count = max_opcode_count
        self._opcode_count = 0

    def __getitem__(self, opcode: int) -> Any:
        self._opcode_count += 1
        if self._opcode_count > self._max_opcode_count:
            raise ValueError(f"it has more than {self._max_opcode_count:,} pickle instructions.")
        if opcode not in self._handlers:
            raise ValueError("it is not a pickle, or contains types other than lists, bytes, numbers and arrays.")
        return self._handlers[opcode]


class _RestrictedUnpickler(pickle._Unpickler):
    """Extends the pure Python unpickler, since ten bytes of input can make the C one allocate gigabytes."""

    def __init__(self, data: bytes, max_opcode_count: int) -> None:
        super().__init__(io.BytesIO(data), encoding="bytes")
        self.dispatch = _OpcodeDispatch(max_opcode_count)  # type: ignore[misc, assignment]
        self.memo = _BoundedMemo(max_opcode_count)
        self._available_bytes = len(data)

    def find_class(self, module: str, name: str) -> Callable[..., object] | None:
        """Return the safe replacement of the global `module.name`. Raise ValueError if there is none."""
        match module.replace("._core", ".core"), name:  # NumPy 2 renamed `core` to `_core`.
            case ("_codecs", "encode") | ("builtins" | "__builtin__", "bytes" | "bytearray"):
                return self._make_bytes
            case "numpy", "ndarray":
                return None  # It is only an argument of `_reconstruct`, and is never called.
            case "numpy", "dtype":
                return PickledDtype
            case "numpy.core.multiarray", "_reconstruct":
                return lambda array_type, shape, type_code: PickledArray()
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, data: PickledArray(data, dtype)
            case "numpy.core.numeric", "_frombuffer":
                return PickledArray
        qualified_name = f"{module}.{name}"
        raise ValueError(f"it imports {qualified_name!r:.80}, and the file may not run code.")

    def _make_bytes(self, data: object = b"", encoding: object = None) -> bytes:
        """Convert `data` to bytes, which protocols below 3 store as Latin-1 text.

        Each conversion makes a copy, so their total size is limited to that of the pickle.
        """
        if isinstance(data, bytes):
            return data
        if not isinstance(data, str) or len(data) > self._available_bytes:
            raise ValueError("it would allocate more bytes than it contains.")
        self._available_bytes -= len(data)
        return data.encode("latin-1")
