"""Runs per-row functions only on the rows that select them.

`tracing.py` traces such a function to a jaxpr, and `branches.py` analyzes it. `tiles.py` evaluates
it and its gradient on a *tile*: a fixed number of slots, each a row or padding. The kernel in
`route.py` sorts a batch by branch and iterates over each branch's tiles (`planning.py`,
`windows.py`), so a row count is a value and never a shape. `cond`, `switch` (`conditionals.py`) and
`experts` (`mixtures.py`) call that kernel, `sequence_scan` (`recurrence.py`) runs a tile of
sequences per time step, and `split` and `merge` (`groups.py`) only sort.
"""

from rowax._src.routing.conditionals import cond, switch
from rowax._src.routing.groups import merge, split
from rowax._src.routing.mixtures import experts
from rowax._src.routing.recurrence import sequence_scan
