"""Print TensorFlow's minimum milliseconds per batch of lookups in a `DenseHashTable`.

python tf_hash_table.py ARRAYS.npz
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).parents[1]))
from timing import benchmark_interleaved

saved = np.load(sys.argv[1])
table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int32, 0, empty_key=-1, deleted_key=-2)
table.insert(saved["keys"], np.arange(len(saved["keys"]), dtype=np.int32) + 1)
batches = itertools.cycle([tf.constant(batch) for batch in saved["batches"]])
lookups = {"eager": table.lookup, "traced": tf.function(table.lookup)}
print(
    min(
        benchmark_interleaved(
            {name: lambda f=f: f(next(batches)) for name, f in lookups.items()}
        ).values()
    )
)
