"""What an H100 would run with the XLA references: temporaries, launches and synchronizations.

`pytest tests/accelerators/test_h100.py -s` prints the figures. It needs `jax[cuda13]`, but no GPU.
"""

import optax
import pytest
from accelerators import h100, steps, test_one_pass
from jax.sharding import AxisType

import rowax as rx

pytestmark = [pytest.mark.default_flags, h100.requires_cuda_plugin]

# [N, D] blocks of temporaries, launches, dynamic controls and host synchronizations.
POOLED = {
    "sgd": (1, 12),
    "momentum": (1, 13),
    "adagrad": (1, 13),
    "rowwise_adagrad": (1, 15),
    "lazy_adam": (1, 17),
    "adamw": (1, 17),
    "scheduled": (1, 19),
    "clipped": (1, 20),
    "apply_if_finite": (1, 20),
    "accumulate": (1, 37, 2, 2),
}


def make_step(name, optimizer="adagrad", mesh=None):
    mesh = mesh or h100.make_mesh(1)
    return steps.make_training_step(*steps.get_operator(name), optimizer, mesh, "xla")


@pytest.mark.parametrize("optimizer", POOLED)
def test_the_pooled_step(optimizer):
    h100.check_step(optimizer, make_step("lookup_pool", optimizer), *POOLED[optimizer])


@pytest.mark.parametrize(
    ("axis_type", "optimizer", "bounds"),
    [
        (AxisType.Auto, "adagrad", (1, 14)),
        (AxisType.Explicit, "lazy_adam", (1, 18)),
        (AxisType.Explicit, "clipped", (1, 21)),
        (AxisType.Explicit, "accumulate", (1, 48, 2, 2)),
    ],
)
def test_the_pooled_step_on_four_gpus(axis_type, optimizer, bounds):
    training = make_step("lookup_pool", optimizer, h100.make_mesh(4, axis_type))
    h100.check_step(f"{optimizer}, four GPUs", training, *bounds)


@pytest.mark.parametrize("name", test_one_pass.STOCK)
def test_stock_formulas_take_at_most_two_blocks(name, monkeypatch):
    tx = rx.optim.lazy(test_one_pass.STOCK[name], tables="embedding")
    monkeypatch.setitem(steps.OPTIMIZERS, name, tx)
    h100.check_step(name, make_step("lookup_pool", name), 2, 23)


def test_no_table_is_copied_for_a_formula_that_ignores_the_gradient(monkeypatch):
    decay = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(1))
    monkeypatch.setitem(steps.OPTIMIZERS, "decay", rx.optim.lazy(decay, tables="embedding"))
    training = make_step("lookup_pool", "decay")
    h100.check_step("decay alone", training, 1, 11)


BOUNDS = {
    "lookup_pool, fixed bags": (1, 14),
    "lookup_pool, weighted": (1, 20),
    "lookup_pool, max": (3, 19),
    "lookup": (1, 10),
    "sequence_pool": (2, 24),
    "sequence_conv": (6, 25),
    "sequence_softmax": (2, 35),
    "sequence_reverse": (1, 15),
    "sequence_expand": (1, 33),
    "sequence_pad": (1, 29),
    "sequence_attention": (10.4, 40, 3, 3),
    "nce": (1.4, 31),
    "sampled_softmax": (1, 33),
    "in_batch_softmax": (2.1, 27),
    "merge": (1, 29),
    "cond": (1, 32, 2),
    "switch": (1, 49),
    "experts": (1, 51),
    "sequence_scan": (9, 42, 3, 2),
    "BowNet": (1, 39),
    "CnnNet": (5.3, 50),
    "EmbedFields, 4 fields": (1, 11),
    "EmbedFields, 32 fields": (1, 11),
}


@pytest.mark.parametrize("name", steps.NAMES[1:])
def test_every_operator(name):
    h100.check_step(name, make_step(name), *BOUNDS[name])


@pytest.mark.parametrize("name", ["sequence_attention", "sequence_scan"])
def test_loops_in_cuda_graphs_need_no_synchronization(name):
    training = make_step(name)
    commands = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
    h100.check_step(
        f"{name}, in a graph", training, *BOUNDS[name][:3], xla_gpu_enable_command_buffer=commands
    )
