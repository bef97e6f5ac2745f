"""A recurrent layer over packed sequences."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from rowax._src.containers import Ragged
from rowax._src.nn.switch import PerRowModule
from rowax._src.routing.recurrence import require_sequences, sequence_scan


class SequenceRNN(nnx.Module):
    """`nnx.RNN` for a `Ragged`: `rowax.sequence_scan` over a cell, with no padding.

    Random layers in the cell use a new key for each row. A cell that changes other state raises.

    Args:
        cell: such as `nnx.LSTMCell` or `nnx.GRUCell`. It maps one sequence's `(carry, row)` to
            `(carry, output)`.
        reverse: whether to start from the end of each sequence. Outputs keep the order of the rows.
        return_carry: whether to return `(last carries, outputs)`, and not only the outputs.

    Example:
        >>> from flax import nnx
        >>> layer = rx.nn.SequenceRNN(nnx.GRUCell(4, 8, rngs=nnx.Rngs(0)))
        >>> layer(rx.Ragged.from_lengths(jnp.ones((6, 4)), [4, 0, 2])).values.shape
        (6, 8)
    """

    def __init__(
        self, cell: nnx.Module, *, reverse: bool = False, return_carry: bool = False
    ) -> None:
        self.cell, self.reverse, self.return_carry = cell, reverse, return_carry

    def __call__(self, x: Ragged, *, initial_carry: Any = None) -> Any:
        """Scan `x` from `initial_carry` (arrays `[B, ...]`), by default `cell.initialize_carry`."""
        require_sequences(x)
        if initial_carry is None:
            shape = (x.num_sequences, *x.values.shape[1:])
            initial_carry = self.cell.initialize_carry(shape, nnx.Rngs(0))  # type: ignore[attr-defined]
        cell = PerRowModule(self.cell, "cell")
        carry, outputs = sequence_scan(
            lambda carry, row: cell(cell.state, row[0], carry, row[1]),
            initial_carry,
            (x.with_values(jnp.arange(x.capacity)), x),
            reverse=self.reverse,
        )
        cell.advance_streams()
        return (carry, outputs) if self.return_carry else outputs
