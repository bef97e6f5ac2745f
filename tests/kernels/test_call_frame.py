"""The handler reads XLA's structs by byte offsets, checked here against XLA's header."""

import ctypes
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import rowax as rx
from rowax._src import kernels
from rowax._src.backends.numba import runtime

HEADER = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())


def parse_struct(name):
    body = re.search(rf"struct {name} \{{(.*?)\}}", HEADER, re.S)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", body)
    fields = [line.strip().rsplit(None, 1) for line in body.split(";")[:-1]]
    return type(name, (ctypes.Structure,), {"_fields_": [(n, to_ctype(t)) for t, n in fields]})


def to_ctype(name):
    if name.endswith("*") or name in ("size_t", "int64_t"):
        return ctypes.c_int64
    return parse_struct(name) if f"struct {name} {{" in HEADER else ctypes.c_int32  # Or an enum.


def get_offset(name, path):
    ctype, total = parse_struct(f"XLA_FFI_{name}"), 0
    for field in path.split("."):
        total, ctype = total + getattr(ctype, field).offset, dict(ctype._fields_)[field]
    return total


FIELDS = {
    "EXTENSION": ("CallFrame", "extension_start"),
    "API": ("CallFrame", "api"),
    "CONTEXT": ("CallFrame", "ctx"),
    "OPERANDS": ("CallFrame", "args.args"),
    "RESULTS": ("CallFrame", "rets.rets"),
    "ATTRIBUTES": ("CallFrame", "attrs.attrs"),
    "FRAME_SIZE": ("CallFrame", "future"),
    "BUFFER_DATA": ("Buffer", "data"),
    "BUFFER_DIMS": ("Buffer", "dims"),
    "ARRAY_SIZE": ("Array", "size"),
    "ARRAY_DATA": ("Array", "data"),
    "API_VERSION": ("Api", "api_version.major_version"),
    "ERROR_CREATE": ("Api", "XLA_FFI_Error_Create"),
    "ERROR_DESTROY": ("Api", "XLA_FFI_Error_Destroy"),
    "POOL_SCHEDULE": ("Api", "XLA_FFI_ThreadPool_Schedule"),
    "POOL_THREADS": ("Api", "XLA_FFI_ThreadPool_NumThreads"),
    "EXTENSION_TYPE": ("Metadata_Extension", "extension_base.type"),
    "EXTENSION_METADATA": ("Metadata_Extension", "metadata"),
    "METADATA_VERSION": ("Metadata", "api_version.major_version"),
    "METADATA_TRAITS": ("Metadata", "traits"),
}


def test_offsets_and_codes_match_the_header():
    assert {name: getattr(runtime, name) for name in FIELDS} == {
        name: get_offset(*field) for name, field in FIELDS.items()
    }
    assert f"XLA_FFI_Extension_Metadata = {runtime.METADATA_TYPE}," in HEADER
    assert f"XLA_FFI_Error_Code_INTERNAL = {runtime.INTERNAL_ERROR}," in HEADER
    assert f"#define XLA_FFI_API_MAJOR {runtime.VERSION[0]}\n" in HEADER


@pytest.mark.parametrize("change", [(8, 0, 0), (-8, 0, 0), (0, -64, 0), (0, 0, 1)])
def test_a_changed_frame_layout_is_rejected(change):
    assert runtime.install_handler() == ""
    assert not runtime.is_known_layout(*(runtime._layout + change))


def test_an_unknown_layout_falls_back_to_xla(monkeypatch):
    monkeypatch.setattr(runtime, "install_handler", lambda: "unknown frame")
    with kernels.record_choices() as choices, jax.default_device(jax.devices("cpu")[0]):
        rows = jax.jit(lambda table: rx.lookup(table, [2, 0]))(jnp.arange(3.0)[:, None])
    assert rows.tolist() == [[2.0], [0.0]]
    assert ("take", "xla", "unknown frame") in choices
    assert {choice.backend for choice in choices} == {"xla"}
