import csv
import importlib.util
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import rowax as rx

MODELS = Path(__file__).parents[2] / "models"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(MODELS)
    # `import click` would replace the package of that name for other tests.
    spec = importlib.util.spec_from_file_location("click_script", MODELS / "click.py")
    click = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(click)


def compute_metrics(labels, probabilities):
    """The AUC and the log loss, without the script's code."""
    positives, negatives = probabilities[labels], probabilities[~labels]
    wins = scipy.stats.mannwhitneyu(positives, negatives).statistic
    log_loss = -np.log(np.concatenate([positives, 1 - negatives])).mean()
    return wins / (len(positives) * len(negatives)), log_loss


def compute_baseline_metrics(fields, labels, split):
    """The best AUC and the best log loss of L2-regularised logistic regressions after `split`.

    The L2 strength is tuned on the test rows themselves, which favours the baseline.
    """
    features, entries = {}, []
    for index, row in enumerate(fields.to_pylist()):
        for name, cell in row.items():
            for value in cell if isinstance(cell, list) else [cell]:
                entries.append((index, features.setdefault((name, value), len(features))))
    matrix = scipy.sparse.csr_array((np.ones(len(entries)), tuple(np.transpose(entries))))
    train, train_labels = matrix[:split], labels[:split]

    def compute_objective(parameters, l2):
        bias, weights = parameters[0], parameters[1:]
        logits = train @ weights + bias
        errors = expit(logits) - train_labels
        loss = np.sum(np.logaddexp(0, logits) - train_labels * logits) + l2 * np.sum(weights**2) / 2
        return loss, np.r_[errors.sum(), train.T @ errors + l2 * weights]

    metrics, parameters = [], np.zeros(1 + len(features))
    for l2 in (300, 100, 30, 10, 3, 1, 0.3, 0.1):
        parameters = scipy.optimize.minimize(
            compute_objective, parameters, (l2,), method="L-BFGS-B", jac=True, tol=1e-7
        ).x
        probabilities = expit(matrix[split:] @ parameters[1:] + parameters[0])
        metrics.append(compute_metrics(labels[split:], probabilities))
    aucs, log_losses = zip(*metrics, strict=True)
    return max(aucs), min(log_losses)


def generate_rare_ids(row_count, seed=0):
    """Additive effects, so a logistic regression is correctly specified. Most ids occur once."""
    rng = np.random.default_rng(seed)
    columns, logits = {}, -1
    sizes = [5, 30, 300, 3000, 10**5] * 2
    for index, (size, scale) in enumerate(zip(sizes, [0.5] * 5 + [0.1] * 5, strict=True)):
        ids = rng.zipf(1.15, row_count) % size
        columns[f"C{index}"] = [f"{x:08x}" for x in ids]
        logits += rng.normal(0, scale, size)[ids]
    return pa.table({**columns, "click": rng.logistic(size=row_count) < logits})


def write_csv(path, table):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, table.column_names)
        writer.writeheader()
        writer.writerows(table.to_pylist())
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def skip_export(monkeypatch):
    monkeypatch.setattr(click, "export_program", lambda *_: None)
    monkeypatch.setattr(click, "load_scorer", lambda _: len)


@pytest.fixture
def skip_tuning(monkeypatch):
    monkeypatch.setattr(click.model, "select_l2", lambda dataset: [[1, 10]] * len(dataset.id_maps))
    monkeypatch.setattr(click.model, "MIN_STEPS_PER_EPOCH", 50)


def test_beats_logistic_regression_on_the_synthetic_data(tmp_path, skip_export):
    table = click.generate_clicks()
    labels, probabilities = table["click"].to_numpy(), click.main(table, tmp_path)
    auc, log_loss = compute_metrics(labels[-len(probabilities) :], probabilities)
    baseline_auc, baseline_log_loss = compute_baseline_metrics(table.drop("click"), labels, 36_000)
    assert auc > baseline_auc + 0.002
    assert log_loss < baseline_log_loss - 0.005


def test_is_no_worse_than_logistic_regression_on_rare_ids(tmp_path):
    """The file has 2,000 rows. Its own 200 test rows are too few to rank two models."""
    table = generate_rare_ids(12_000)
    click.main(click.read_clicks(write_csv(tmp_path / "a.csv", table[:2000])), tmp_path)
    probabilities = click.load_scorer(tmp_path / "program")(table[1800:])
    labels = table["click"].to_numpy()
    auc, log_loss = compute_metrics(labels[1800:], probabilities)
    baseline_auc, baseline_log_loss = compute_baseline_metrics(table.drop("click"), labels, 1800)
    assert auc >= baseline_auc
    assert log_loss <= baseline_log_loss


def generate_day(day):
    """Each day adds items and users. The first field has a list, and the last has no rare id."""
    rng = np.random.default_rng(day)
    item, user = rng.integers(10 * day, 10 * day + 30, (2, 600))
    columns = {
        "history": [[f"item-{x}" for x in range(start, start + start % 3)] for start in user],
        "item": [None if x % 10 == 9 else f"item-{x}" for x in item],
        "user": user + 2**60,
        "zone": rng.choice(["east", "west"], 600),
        "click": rng.logistic(size=600) < 4 * (item % 2) - 2,
    }
    return pa.table(columns)


def test_three_days_of_training_serving_and_growing(tmp_path, skip_tuning, monkeypatch):
    run, previous_rows, previous_table = tmp_path / "run", {}, None
    start_tables, create_state = [], click.model.create_state

    def record_state(*arguments):
        graph, state = create_state(*arguments)
        start_tables.append(click.model.get_table(state[0]).copy())
        return graph, state

    monkeypatch.setattr(click.model, "create_state", record_state)
    for day in range(3):
        path = tmp_path / f"day-{day}.parquet"
        pyarrow.parquet.write_table(generate_day(day), path)
        table = click.read_clicks(path)
        probabilities = click.main(table, run, new_data=day > 0)

        score_request, requests = click.load_scorer(run / "program"), table[540:].to_pylist()
        for request, expected in zip(requests[:10], probabilities, strict=False):
            served = score_request({name: [value] for name, value in request.items()})
            assert_allclose(served, [expected], rtol=1e-5)

        # Each id starts the day with the weights that the previous day exported for it.
        program = rx.program.load(run / "program")
        id_maps = click.load_id_maps(run / "program", program.manifest.metadata["fields"])
        rows = [(name, x) for name, ids in id_maps.items() for x in ids.keys(range(ids.num_rows))]
        rows = {key: row for row, key in enumerate(rows)}
        for key, row in previous_rows.items():
            assert_array_equal(start_tables[day][rows[key]], previous_table[row])
        assert ("item", f"item-{10 * day + 25}") in rows.keys() - previous_rows.keys()
        previous_rows, previous_table = rows, np.array(max(program.state.values(), key=np.size))
        assert len(previous_table) == len(rows)
        is_trained = (previous_table != start_tables[day]).any(axis=1)
        assert is_trained[rows["item", f"item-{10 * day + 25}"]]
        assert not previous_table[rows["zone", None]].any()

    # Items 0 and 1 occur only on the first day.
    unknown = {"history": [None] * 2, "user": [5] * 2, "zone": ["north"] * 2}
    even, odd = score_request({**unknown, "item": ["item-0", "item-1"]})
    assert even < 0.35 < 0.65 < odd
    assert [path.name for path in run.glob("ids-*")] == ["ids-4"]


def test_resuming_equals_an_uninterrupted_run(tmp_path, skip_tuning, skip_export, monkeypatch):
    monday, tuesday = generate_day(0), generate_day(1)
    click.main(monday, tmp_path / "a", epochs=2)
    expected = click.main(tuesday, tmp_path / "a", epochs=4, new_data=True)

    click.main(monday, tmp_path / "b", epochs=1)
    click.main(monday.select(monday.column_names[::-1]), tmp_path / "b")
    with monkeypatch.context() as patch:  # Stop after saving the maps, before any checkpoint.
        patch.setattr(click.model, "train_step", None)
        with pytest.raises(TypeError, match="not callable"):
            click.main(tuesday, tmp_path / "b", new_data=True)
    click.main(tuesday, tmp_path / "b", epochs=3, new_data=True)
    for _ in range(2):  # Repeating a completed command trains nothing.
        assert_array_equal(click.main(tuesday, tmp_path / "b", new_data=True), expected)


def test_invalid_resumes_raise_and_change_nothing(tmp_path, skip_tuning, skip_export):
    monday, tuesday = generate_day(0), generate_day(1)
    click.main(monday, tmp_path)
    files = read_files(tmp_path)
    text_users = tuesday.set_column(2, "user", tuesday["user"].cast(pa.string()))
    for table, options, message in [
        (tuesday, {"epochs": 3}, "other data. Pass --new-data"),
        (monday.set_column(4, "click", tuesday["click"]), {}, "other data"),
        (tuesday, {"new_data": True, "epochs": 2}, "--epochs 2 leaves no epoch"),
        (tuesday.drop("zone"), {"new_data": True}, "has fields"),
        (text_users, {"new_data": True}, "Column 'user'"),
    ]:
        with pytest.raises(ValueError, match=message):
            click.main(table, tmp_path, **options)
    assert read_files(tmp_path) == files


def test_runs_of_other_versions_are_rejected_and_unchanged(tmp_path):
    """Release 8591d12 saved a checkpoint without metadata."""
    with ocp.CheckpointManager(tmp_path / "checkpoints") as checkpoints:
        checkpoints.save(2, args=ocp.args.StandardSave({"embedding": jax.numpy.ones((3, 16))}))
    (tmp_path / "program").mkdir()
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match="another version of this script"):
        click.main(generate_day(0), tmp_path, epochs=3, new_data=True)
    assert read_files(tmp_path) == files
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="a program but no checkpoint"):
        click.main(generate_day(0), tmp_path)


def test_auc_counts_a_tie_as_half():
    assert click.model.compute_auc(np.array([0, 0, 1, 1]), np.array([1, 2, 2, 3])) == 3.5 / 4


@pytest.mark.parametrize(
    ("text", "option", "expected_label"),
    [
        ("\ufeffid,Y\r\n007,1.0\r\n7,False\r\nNA,0\r\n,1.00E+00\r\n", "y", "Y"),
        ("Log;\nid;Click\n007;TRUE\n7;FALSE\nNA;0,0\n;1\n", None, "Click"),
        ("1\t007\n0\t7\n0\tNA\n1\t\n", None, "1"),
        ("007\t1\n7\t0\nNA\t0\n\t1\n", "2", "2"),
    ],
)
def test_layouts_give_exact_ids_and_labels(tmp_path, text, option, expected_label):
    (tmp_path / "clicks").write_bytes(text.encode())
    label, labels, fields = click.split_labels(
        click.read_clicks(tmp_path / "clicks", option), option
    )
    assert (label, labels.tolist()) == (expected_label, [1, 0, 0, 1])
    assert [column.to_pylist() for column in fields.columns] == [["007", "7", "NA", None]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,click\na,1\nb,2\n", "row 2 is '2'"),
        ("id,click\na,1\nb,\n", "row 2 is None"),
        ("1\ta\n0\tb\n0\ta\n1\ta\n?\tb\n0\ta\n", "row 5 is '\\?'"),
        ("id,y\na,1\nb,0\n", "Pass --label"),
        ("1\t0\ta\n0\t1\tb\n", "2 label columns. Pass --label"),
        ('id,click\n"a,1\nb,0\nc",1\n', "row 1 of column 'id' spans several lines"),
    ],
)
def test_invalid_files_raise(tmp_path, text, message):
    (tmp_path / "clicks").write_text(text)
    with pytest.raises(ValueError, match=message):
        click.split_labels(click.read_clicks(tmp_path / "clicks"))
