import operator
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax import lax

import rowax as rx

pytestmark = pytest.mark.default_flags

NO_COPIES = "No copy or temporary is as large as a table."
SHAPE = (50_021, 8)
IDS = jnp.arange(4096).reshape(128, 32)
LOSSES = {
    "linear": lambda t: (rx.lookup_pool(t, IDS).sum(), rx.lookup(t, IDS[0])),
    "indexing": lambda t: (t[IDS].sum(), t[IDS[0]]),
    "weighted": lambda t: (rx.lookup_pool(t, IDS, weights=t[IDS][..., 0]).sum(), t[IDS].max()),
}
OPTIMIZERS = {
    "sgd": rx.optim.sgd(0.1),
    "adagrad": rx.optim.adagrad(0.1),
    "rowwise": rx.optim.rowwise_adagrad(0.1, tables="table"),
    "adamw": rx.optim.lazy(optax.adamw(0.1), tables="table"),
    "chained": optax.chain(
        rx.optim.clip_by_global_norm(1),
        rx.optim.regularize(l2=0.1, tables="table"),
        rx.optim.adagrad(0.1),
    ),
    "accumulated": rx.optim.accumulate(rx.optim.lazy_adam(0.1, tables="table"), 2, capacity=9000),
}


def explain_step(loss, tx, donate=(0, 1), transform=rx.value_and_grad, table=None):
    def run_step(params, state):
        outputs, gradients = transform(lambda p: loss(p["table"]), has_aux=True)(params)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, outputs

    params = {"table": jnp.ones(SHAPE) if table is None else table}
    return rx.explain(jax.jit(run_step, donate_argnums=donate), params, tx.init(params))


@pytest.mark.parametrize("loss", LOSSES)
def test_returning_the_loss_and_metrics_copies_no_table(loss, kernel_set):
    first, *back_ends, last = explain_step(LOSSES[loss], OPTIMIZERS["sgd"]).splitlines()
    assert (first, last) == ("table float32[50021, 8]: sparse", NO_COPIES)
    expected = {
        "auto": r"numba: add, .*\.",
        "xla": r'xla: add, .* \(rowax.implementation\("xla"\).*',
    }
    assert re.fullmatch(f"Kernels on {expected[kernel_set]}", back_ends[0])


@pytest.mark.parametrize("tx", OPTIMIZERS)
def test_optimizers_work_in_place(tx, kernel_set):
    text = explain_step(LOSSES["linear"], OPTIMIZERS[tx])
    assert text.endswith(NO_COPIES)
    assert ("Kernels on xla" in text) == (kernel_set == "xla")


@pytest.mark.parametrize(("shape", "dtype"), [(SHAPE[:1], jnp.float32), (SHAPE, jnp.float16)])
def test_vectors_and_narrow_tables_are_not_copied(shape, dtype, kernel_set):
    table = jnp.ones(shape, dtype)
    assert explain_step(LOSSES["linear"], OPTIMIZERS["adamw"], table=table).endswith(NO_COPIES)


def test_a_bfloat16_table_is_not_copied():
    table = jnp.ones(SHAPE, jnp.bfloat16)
    assert explain_step(LOSSES["linear"], OPTIMIZERS["adamw"], table=table).endswith(NO_COPIES)


def test_missing_donation_is_reported(capsys):
    text = explain_step(LOSSES["linear"], OPTIMIZERS["adagrad"], donate=())
    assert "table-sized copy" in text
    assert "donate_argnums" in text
    assert capsys.readouterr().out == text + "\n"


def test_a_read_outside_the_loss_is_reported():
    @jax.jit(donate_argnums=0)
    def run_step(table):
        return table + rx.grad(lambda t: t[IDS].sum())(table), table[IDS[0]]

    assert "has_aux" in rx.explain(run_step, jnp.ones(SHAPE))


def test_a_dense_table_is_reported_with_its_line():
    text = explain_step(lambda t: ((t[IDS[0]] @ t.T).sum(), ()), OPTIMIZERS["adagrad"])
    assert "dense\n  `dot_general` at " in text
    assert "test_explain.py" in text
    assert "table-sized temporary" in text


def test_a_step_with_jax_grad_gets_a_hint():
    text = explain_step(LOSSES["indexing"], optax.adam(0.1), transform=jax.value_and_grad)
    assert "does not call rowax.grad" in text
    assert "table-sized temporary" in text


def test_an_nnx_step_that_has_already_run():
    model = nnx.Embed(*SHAPE, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZERS["adagrad"], wrt=nnx.Param)

    def run_step(model, optimizer):
        optimizer.update(model, rx.nn.grad(lambda model: model(IDS).sum())(model))

    donating = nnx.jit(run_step, donate_argnums=(0, 1))
    donating(model, optimizer)
    text = rx.explain(donating, model, optimizer)
    assert re.fullmatch(
        rf"embedding float32\[50021, 8\]: sparse\nKernels on numba.*\n{NO_COPIES}", text
    )
    assert rx.explain(donating, model, optimizer) == text
    assert "donate_argnums" in rx.explain(nnx.jit(run_step), model, optimizer)


def explain_with_small_table(read, after=lambda params: ()):
    def compute_loss(params):
        return jnp.abs(read(params["large"])).sum() + params["small"][IDS[0] % 9].sum()

    def run_step(params):
        params = jax.tree.map(operator.sub, params, rx.grad(compute_loss)(params))
        return params, after(params)

    params = {"large": jnp.ones(SHAPE), "small": jnp.ones((99, 8))}
    return rx.explain(jax.jit(run_step, donate_argnums=0), params)


@pytest.mark.parametrize(
    ("read", "hint"),
    [
        (lambda t: t @ jnp.arange(8.0), "reads every element"),
        (lambda t: (jnp.concatenate([t[:1], t]) * jnp.arange(8.0))[IDS], "look up the rows first"),
        (lambda t: (t @ jnp.ones((8, 8)))[IDS], "look up the rows first"),
        (lambda t: t[1:][IDS, IDS % 8], "along its last axis"),
    ],
)
def test_a_large_dense_parameter_is_always_reported(read, hint):
    text = explain_with_small_table(read)
    assert re.search(rf"large float32\[50021, 8\]: dense\n.*{hint}", text)
    assert "The gradient of large is dense" in text


def test_a_copy_of_nearly_all_rows_is_detected():
    text = explain_with_small_table(
        lambda t: rx.lookup(jnp.sin(lax.stop_gradient(t[1:])), IDS) + t[IDS]
    )
    assert "large float32[50021, 8]: sparse" in text
    assert "A table-sized temporary, [50020, 8]" in text


def test_a_dense_average_is_reported_by_its_line():
    text = explain_with_small_table(lambda t: t[IDS], after=lambda params: 0.9 * params["large"])
    assert re.search(r"`mul` at \S*test_explain.py.* outside the step", text)
    assert "tables=" not in text


def test_a_table_densified_by_the_optimizer_gets_the_tables_hint():
    tx = optax.chain(rx.optim.regularize(l2=0.1), rx.optim.sgd(0.1))
    assert "name the table in the tables=" in explain_step(LOSSES["linear"], tx)


def test_a_complex_table_is_reported_as_complex():
    with pytest.raises(ValueError, match="it is complex"):
        rx.grad(lambda t: jnp.abs(t[IDS[0]]).sum(), sparse=True)(jnp.ones((99, 2), complex))


@pytest.mark.parametrize("transform", [rx.grad, jax.grad])
def test_a_weight_of_the_size_of_a_table_or_of_the_logits_is_no_table(transform):
    def compute_loss(params, ids):
        logits = jnp.tanh(params["table"][ids] @ params["first"]) @ params["second"]
        return jnp.take_along_axis(logits, ids[:, None] % 32, 1).sum()

    def run_step(params, ids):
        return jax.tree.map(operator.sub, params, transform(compute_loss)(params, ids))

    shapes = {"table": (256, 8), "first": (8, 64), "second": (64, 32)}
    params = {name: jnp.ones(shape) for name, shape in shapes.items()}
    text = rx.explain(jax.jit(run_step, donate_argnums=0), params, jnp.arange(64))
    assert not re.search(r"first|second|Untie|\[64, 32\]", text)
    assert "[256, 8]" in text


def test_a_tied_table_that_is_read_in_a_loop_is_a_table():
    def compute_loss(table):
        return (lax.map(lambda ids: table[ids].sum(0), IDS[:3] % 9) @ table.T).sum()

    with pytest.raises(ValueError, match="Untie"):
        rx.grad(compute_loss, sparse=True)(jnp.ones((9, 4)))
