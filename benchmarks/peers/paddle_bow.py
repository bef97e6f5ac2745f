"""Print Paddle's milliseconds per step for the IMDB bag-of-words program, on saved batches."""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import paddle

sys.path.append(str(Path(__file__).parents[1]))
from timing import benchmark_interleaved

paddle.enable_static()
saved, place, nn = np.load(sys.argv[1]), paddle.CPUPlace(), paddle.static.nn
words = paddle.static.data("words", [-1, 1], "int64", lod_level=1)
label = paddle.static.data("label", [-1, 1], "int64")
x = nn.embedding(words, [int(saved["num_rows"]), 128], is_sparse=True)
x = paddle.tanh(nn.sequence_pool(x, "sum"))
logits = nn.fc(nn.fc(nn.fc(x, 128, activation="tanh"), 96, activation="tanh"), 2)
loss = paddle.nn.functional.cross_entropy(logits, label)
accuracy = paddle.static.accuracy(logits, label)
paddle.optimizer.Adagrad(0.01).minimize(loss)
executor = paddle.static.Executor(place)
executor.run(paddle.static.default_startup_program())


def make_feed(index):
    ids, lengths, labels = (saved[f"{key}{index}"] for key in ("ids", "lengths", "labels"))
    tensor = paddle.base.create_lod_tensor(ids.astype("int64")[:, None], [lengths.tolist()], place)
    return {"words": tensor, "label": labels.astype("int64")[:, None]}


feeds = itertools.cycle([make_feed(index) for index in range(saved["num_batches"])])


def step():
    executor.run(feed=next(feeds), fetch_list=[loss, accuracy])


timings = []
for threads in (1, os.cpu_count()):
    paddle.base.core.set_num_threads(threads)
    timings.append(benchmark_interleaved({"step": step}, seconds=0.7)["step"])
print(min(timings))
