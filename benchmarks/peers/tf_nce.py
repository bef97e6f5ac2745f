"""Print TensorFlow's milliseconds per step for `tf.nn.nce_loss` with Adagrad, in a `tf.function`.

python tf_nce.py ARRAYS.npz CLASSES NEGATIVES
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).parents[1]))
from timing import benchmark_interleaved

saved, (classes, negatives) = np.load(sys.argv[1]), map(int, sys.argv[2:])
x = tf.Variable(saved["x"])
weight = tf.Variable(tf.random.uniform([classes, x.shape[1]], -0.1, 0.1))
bias = tf.Variable(tf.zeros([classes]))
# Keras's Adagrad makes sparse gradients dense. This one has a fused sparse kernel.
optimizer = tf.compat.v1.train.AdagradOptimizer(0.01)
batches = itertools.cycle([tf.constant(row[:, None], tf.int64) for row in saved["labels"]])


@tf.function
def step(labels):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.nce_loss(weight, bias, labels, x, negatives, classes))
    variables = [x, weight, bias]
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return loss


print(benchmark_interleaved({"step": lambda: step(next(batches)).numpy()})["step"])
