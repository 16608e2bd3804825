"""The built libweir, through ctypes. A failure raises OSError."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from harness import WEIR, Word

DIRECT, WINDOW, EPHEMERAL, NONE = range(4)
PATH = WEIR.parent / "src/library/libweir.so"

_COUNTS = """size_bytes memory_bytes resident_bytes dirty_bytes in_flight_bytes oldest_dirty_ns hit_bytes miss_bytes
    written_bytes mapped_read_bytes"""


class Stats(ctypes.Structure):
    _fields_ = [(name, c_uint64) for name in _COUNTS.split()] + [("mapping", c_uint32), ("read_only", c_uint32)]


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(PATH))
    for name, (result, *arguments) in {
        "open": (c_int, POINTER(c_char_p), POINTER(c_void_p), c_char_p, c_size_t),
        "connect": (c_int, c_char_p, c_uint, POINTER(c_void_p)),
        "close": (c_int, c_void_p),
        "pread": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64),
        "pwrite": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64),
        "zero": (c_int, c_void_p, c_uint64, c_uint64),
        "trim": (c_int, c_void_p, c_uint64, c_uint64),
        "flush": (c_int, c_void_p),
        "sync": (c_int, c_void_p),
        "size": (c_int64, c_void_p),
        "get_stats": (c_int, c_void_p, c_void_p, c_size_t),
        "strerror": (c_char_p, c_int),
    }.items():
        function = getattr(loaded, f"weir_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def _checked(result: int, message: bytes = b"") -> int:
    if result < 0:
        raise OSError(-result, (message or library().weir_strerror(result)).decode())
    return result


@contextlib.contextmanager
def fails_with(code: int, text: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        assert (error.errno, text in error.strerror) == (code, True), error
    else:
        raise AssertionError("it did not fail")


class Disk(contextlib.AbstractContextManager["Disk"]):
    def __init__(self) -> None:
        self.handle = c_void_p()

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, name: str, *arguments: Any) -> int:
        return _checked(getattr(library(), f"weir_{name}")(self.handle, *arguments))

    def close(self) -> None:
        try:
            self.call("close")
        finally:
            self.handle = c_void_p()

    def pread(self, length: int, offset: int) -> bytes:
        buffer = ctypes.create_string_buffer(length)
        return ctypes.string_at(buffer, self.call("pread", buffer, length, offset))

    def pwrite(self, data: bytes, offset: int) -> None:
        assert self.call("pwrite", data, len(data), offset) == len(data)

    def stats(self) -> Stats:
        stats = Stats()
        self.call("get_stats", byref(stats), ctypes.sizeof(stats))
        return stats


def connect(name: str, mapping: int = DIRECT) -> Disk:
    disk = Disk()
    _checked(library().weir_connect(name.encode(), mapping, byref(disk.handle)))
    return disk


def embed(*arguments: Word) -> Disk:
    disk, message = Disk(), ctypes.create_string_buffer(1024)
    words = (c_char_p * (len(arguments) + 1))(*(str(word).encode() for word in arguments))
    _checked(library().weir_open(words, byref(disk.handle), message, len(message)), message.value)
    return disk
