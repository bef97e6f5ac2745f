"""Print Paddle's milliseconds per step for sparse NCE with Adagrad.

python paddle_nce.py ARRAYS.npz CLASSES NEGATIVES BIAS
"""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import paddle

sys.path.append(str(Path(__file__).parents[1]))
from timing import benchmark_interleaved

paddle.enable_static()
saved, (classes, negatives, bias) = np.load(sys.argv[1]), map(int, sys.argv[2:])
x = paddle.static.create_parameter(saved["x"].shape, "float32")
label = paddle.static.data("label", [len(saved["x"]), 1], "int64")
cost = paddle.static.nn.nce(
    x, label, classes, bias_attr=None if bias else False, num_neg_samples=negatives, is_sparse=True
)
loss = paddle.mean(cost)
paddle.optimizer.Adagrad(0.01).minimize(loss)
executor = paddle.static.Executor(paddle.CPUPlace())
executor.run(paddle.static.default_startup_program())
feeds = itertools.cycle([{"label": row.astype("int64")[:, None]} for row in saved["labels"]])


def step():
    executor.run(feed=next(feeds), fetch_list=[loss])


timings = []
for threads in (1, os.cpu_count()):
    paddle.base.core.set_num_threads(threads)
    timings.append(benchmark_interleaved({"step": step}, rounds=2)["step"])
print(min(timings))
