"""Paddle's models and tensor files. Reading one never runs code from it."""

from rowax._src.formats import Variable
from rowax._src.paddle.models import Model, describe, load_params, save_params
from rowax._src.paddle.records import (
    load_lod_tensor,
    load_selected_rows,
    save_lod_tensor,
    save_selected_rows,
)

__all__ = [
    "Model",
    "Variable",
    "describe",
    "load_lod_tensor",
    "load_params",
    "load_selected_rows",
    "save_lod_tensor",
    "save_params",
    "save_selected_rows",
]
