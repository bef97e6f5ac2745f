"""Raw memory for Numba: atomics, C calls, and advice to Linux about the pages of large buffers.

Addresses are int64, and words are 8 bytes.
"""

import functools
import sys
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rowax._src.backends.numba.buffers import BEYOND_CACHE_BYTES, get_address
from rowax._src.backends.numba.llvm import Builder, Context, Intrinsic, Value, define_intrinsic
from rowax._src.backends.numba.tasks import Buffer, Task, loop, split_range

WORD = ir.IntType(64)


def get_word_pointer(builder: Builder, address: Value, offset: int = 0) -> Value:
    return builder.inttoptr(builder.add(address, WORD(offset)), WORD.as_pointer())


def _unpack_words(
    context: Context, builder: Builder, values: Value, layout: types.BaseTuple
) -> list[Any]:
    members = cgutils.unpack_tuple(builder, values, len(layout))
    return [context.cast(builder, *pair, types.int64) for pair in zip(members, layout, strict=True)]


def _emit_call(builder: Builder, address: Value, words: list[Any]) -> Value:
    signature = ir.FunctionType(WORD, [WORD] * len(words))
    return builder.call(builder.inttoptr(address, signature.as_pointer()), words)


@define_intrinsic
def load_word(address: types.Type) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        return builder.load_atomic(get_word_pointer(builder, values[0]), "acquire", 8)

    return types.int64(types.int64), emit


@define_intrinsic
def store_word(address: types.Type, word: types.Type) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        builder.store_atomic(values[1], get_word_pointer(builder, values[0]), "release", 8)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), emit


@define_intrinsic
def fetch_add(address: types.Type, amount: types.Type) -> Intrinsic:
    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        return builder.atomic_rmw("add", get_word_pointer(builder, values[0]), values[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@functools.partial(define_intrinsic, prefer_literal=True)
def resolve_symbol(name: types.Type) -> Intrinsic:
    """Return the address of symbol `name`, resolved at load time so cached code stays valid."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        signature = ir.FunctionType(WORD, [], var_arg=True)
        function = cgutils.get_or_insert_function(builder.module, signature, name.literal_value)
        function.attributes.add("nobuiltin")
        return builder.ptrtoint(function, WORD)

    return types.int64(name), emit


@define_intrinsic
def call_function(address: types.Type, arguments: types.Type) -> Intrinsic:
    """Call the C function at `address` with a tuple of words."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        return _emit_call(builder, values[0], _unpack_words(context, builder, values[1], arguments))

    return types.int64(types.int64, arguments), emit


@define_intrinsic
def call_with_struct(address: types.Type, fields: types.Type) -> Intrinsic:
    """Call one of XLA's functions, whose argument is `{size, extensions, *fields}`."""

    def emit(context: Context, builder: Builder, *values: Value) -> Value:
        header = [WORD(8 * (len(fields) + 2)), WORD(0)]
        words = header + _unpack_words(context, builder, values[1], fields)
        struct = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words))
        return _emit_call(builder, values[0], [builder.ptrtoint(struct, WORD)])

    return types.int64(types.int64, fields), emit


HUGE_PAGE, _MAX_SMALL_PAGE = 1 << 21, 1 << 16
_ON_LINUX = sys.platform == "linux"
_MADV_DONTNEED, _MADV_FREE, _MADV_HUGEPAGE, _MADV_COLLAPSE = 4, 8, 14, 25

_TABLE_SLOTS = 4093
# A new table can reuse the address of a freed one, so each address is rechecked periodically.
_RECHECK_CALLS = 256
# A table that is not donated moves on every step, and would be copied to huge pages each time. So
# only a few of each size are copied on their first call, and the rest once their address is stable.
_MAX_SPECULATIVE_COPIES, _CALLS_UNTIL_STABLE = 3, 16

_tables_seen = np.zeros((_TABLE_SLOTS, 2), np.int64)
_speculative_copies = np.zeros(_TABLE_SLOTS, np.int64)
llvmlite.binding.add_symbol("rowax_tables_seen", _tables_seen.ctypes.data)
llvmlite.binding.add_symbol("rowax_speculative_copies", _speculative_copies.ctypes.data)


@loop
def _advise_pages(start: int, end: int, advice: int) -> bool:
    arguments = start, end - start, advice
    return _ON_LINUX and not call_function(resolve_symbol("madvise"), arguments) & 0xFFFFFFFF


@loop
def _advise_huge_pages(start: int, end: int, advice: int) -> None:
    """Advise only the huge pages inside `[start, end)`: adjacent memory may have other users."""
    first, last = (start + HUGE_PAGE - 1) & -HUGE_PAGE, end & -HUGE_PAGE
    if first < last:
        _advise_pages(first, last, advice)


@loop
def fault_in_huge_pages(start: int, end: int) -> None:
    """Request huge pages for a result buffer, which may be newly mapped."""
    _advise_huge_pages(start, end, _MADV_HUGEPAGE)


@loop
def move_to_huge_pages(start: int, end: int) -> None:
    """Copy a table to huge pages, since random row accesses would miss the TLB."""
    slot = resolve_symbol("rowax_tables_seen") + 16 * (start // HUGE_PAGE % _TABLE_SLOTS)
    if load_word(slot) != end:
        store_word(slot, end)
        store_word(slot + 8, 0)
    calls = fetch_add(slot + 8, 1)
    copies = resolve_symbol("rowax_speculative_copies") + 8 * ((end - start) % _TABLE_SLOTS)
    is_stable = calls % _RECHECK_CALLS == _CALLS_UNTIL_STABLE
    if is_stable:
        store_word(copies, 0)
    if is_stable or (calls == 0 and fetch_add(copies, 1) < _MAX_SPECULATIVE_COPIES):
        _advise_huge_pages(start, end, _MADV_COLLAPSE)


@loop
def _discard_pages(start: int, end: int) -> bool:
    """Return the pages to the operating system, and return whether they now read as zeros."""
    # That is true only for private anonymous memory, and MADV_FREE rejects any other.
    return _advise_pages(start, end, _MADV_FREE) and _advise_pages(start, end, _MADV_DONTNEED)


@loop
def _zero_bytes(start: int, end: int) -> None:
    call_function(resolve_symbol("memset"), (start, 0, end - start))


@loop
def clear_padding(task: Task, buffer: Buffer, used: int) -> None:
    """Zero this task's partition of `buffer[used:]`. A large buffer's pages are released."""
    if task.panel:
        return
    start, end = get_address(buffer, used), get_address(buffer, len(buffer))
    first_page, last_page = (start + HUGE_PAGE - 1) & -HUGE_PAGE, end & -_MAX_SMALL_PAGE
    is_large = end - get_address(buffer, 0) >= BEYOND_CACHE_BYTES
    if not (is_large and first_page < last_page):
        first, last = split_range(task, end - start)
        _zero_bytes(start + first, start + last)
    elif task.part == 0:
        _zero_bytes(start, first_page)
        _zero_bytes(last_page if _discard_pages(first_page, last_page) else first_page, end)
