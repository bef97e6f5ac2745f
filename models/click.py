"""Train a click model on raw ids, and export a program that scores new rows.

Every column but the label is a field of ids: strings, integers or, in Parquet, lists of them. The
last tenth of the rows is held out. Run it again with the same --out to resume, and add --new-data
to continue on the next day's file.
"""

import argparse
import re
import shutil
from pathlib import Path

import click_model as model
import jax
import numpy as np
import orbax.checkpoint as ocp
import pyarrow as pa
from click_data import (
    admit_ids,
    compute_checksum,
    encode_ids,
    generate_clicks,
    read_clicks,
    split_labels,
)
from flax import nnx
from scipy.special import expit

import rowax as rx

RUN_VERSION = 2


def get_map_filenames(field_names):
    return {name: f"field-{index}.ids" for index, name in enumerate(field_names)}


def load_id_maps(directory, filenames):
    return {name: rx.data.IdMap.load(directory / file) for name, file in filenames.items()}


def export_program(path, graph, params, id_maps, fields):
    def predict(params, ids):
        return {"probability": jax.nn.sigmoid(nnx.merge(graph, params)(ids))}

    filenames = get_map_filenames(id_maps)
    rx.program.export(
        path,
        predict=predict,
        feeds=encode_ids(id_maps, fields[: model.BATCH_SIZE]),
        state=params,
        assets={filenames[name]: id_map for name, id_map in id_maps.items()},
        bounds={name: id_map.num_rows for name, id_map in id_maps.items()},
        metadata={"fields": filenames},
        overwrite=True,
    )


def load_scorer(program_directory):
    """Return a function from columns of raw ids to probabilities. It needs no model code."""
    program = rx.program.load(program_directory)
    id_maps = load_id_maps(program_directory, program.manifest.metadata["fields"])

    def score_request(columns):
        ids = {name: id_map.rows(columns[name]) for name, id_map in id_maps.items()}
        for feed in program.manifest.predict_feeds:
            # A column of only missing values does not show that its field contains lists.
            if feed.lod_level and not isinstance(ids[feed.name], rx.Ragged):
                lists = [[] if x is None else [x] for x in pa.array(columns[feed.name]).to_pylist()]
                ids[feed.name] = id_maps[feed.name].rows(lists)
        return np.asarray(program.predict(program.state, ids)["probability"])

    return score_request


def read_run(checkpoints, output_directory):
    """Return the metadata of the latest checkpoint, or None for a new run."""
    if checkpoints.latest_step() is None:
        if (output_directory / "program").exists():
            raise ValueError(
                f"{output_directory} has a program but no checkpoint, so training would replace "
                "it with a new model. Pass another --out."
            )
        return None
    run = checkpoints.metadata(checkpoints.latest_step()).custom_metadata or {}
    if run.get("version") != RUN_VERSION:
        raise ValueError(
            f"Cannot resume {output_directory}: another version of this script saved it, with a "
            "different model. It is unchanged, and its program still runs. Pass another --out."
        )
    return run


def check_resumable(run, description, new_data):
    for key in ("label", "fields"):
        if run[key] != description[key]:
            raise ValueError(
                f"The run in --out has {key} {run[key]!r}, but the file has {description[key]!r}. "
                "Rename the columns, or pass another --out."
            )
    if run["checksum"] != description["checksum"] and not new_data:
        raise ValueError(
            "The run in --out was last trained on other data. Pass --new-data to continue on this "
            "file, or another --out to start a new run."
        )


def train_and_export(table, output_directory, checkpoints, label, epochs, new_data):
    label, labels, fields = split_labels(table, label)
    train_count = len(labels) * 9 // 10
    if train_count < 4:
        raise ValueError(f"Training needs at least 5 rows, but the file has {len(labels)}.")
    train_fields, train_labels = fields[:train_count], labels[:train_count]
    description = {
        "label": label,
        "fields": fields.column_names,
        "checksum": compute_checksum(fields, labels),
    }
    filenames = get_map_filenames(fields.column_names)
    completed_epochs = checkpoints.latest_step() or 0
    id_maps, state = {}, None
    if run := read_run(checkpoints, output_directory):
        check_resumable(run, description, new_data)
        id_maps = load_id_maps(output_directory / f"ids-{run['first_epoch']}", filenames)
        graph, params = model.create_model(id_maps)
        target = (params, model.tx.init(params)), rx.nn.describe_fields(params)
        state, _ = checkpoints.restore(completed_epochs, args=ocp.args.StandardRestore(target))
        print(f"resumed after epoch {completed_epochs}")
    elif len(np.unique(train_labels)) < 2:
        raise ValueError(f"Column {label!r} has one value in all training rows. Shuffle the rows.")

    is_new_file = not run or run["checksum"] != description["checksum"]
    first_epoch = completed_epochs if is_new_file else run["first_epoch"]
    epochs = first_epoch + model.DEFAULT_EPOCHS if epochs is None else epochs
    if is_new_file and epochs <= completed_epochs:
        raise ValueError(
            f"--epochs {epochs} leaves no epoch for this file, since it includes the "
            f"{completed_epochs} completed ones. Increase it, or omit it to train "
            f"{model.DEFAULT_EPOCHS} more."
        )
    if is_new_file:
        id_maps = admit_ids(id_maps, train_fields)
    dataset = model.Dataset(id_maps, train_fields, train_labels)
    # Each file has its own copy of the maps, so that an interrupted run leaves those of the latest
    # checkpoint unchanged.
    map_directory = output_directory / f"ids-{first_epoch}"
    if is_new_file:
        field_l2 = run["field_l2"] if run else model.select_l2(dataset)
        graph, state = model.create_state(dataset, field_l2, state)
        run = dict(description, version=RUN_VERSION, first_epoch=first_epoch, field_l2=field_l2)
        for name, id_map in id_maps.items():
            id_map.save(map_directory / filenames[name])

    batcher = dataset.create_batcher()
    for epoch in range(completed_epochs, epochs):
        losses = []
        for batch in batcher.epoch(epoch):
            state, loss = model.train_step(graph, state, *batch)
            losses.append(loss)
        item = state, rx.nn.describe_fields(state[0])
        checkpoints.save(epoch + 1, args=ocp.args.StandardSave(item), custom_metadata=run)
        print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    for earlier_epoch in range(first_epoch):
        shutil.rmtree(output_directory / f"ids-{earlier_epoch}", ignore_errors=True)

    test_fields, test_labels = fields[train_count:], labels[train_count:]
    logits = model.predict_logits(graph, state[0], encode_ids(id_maps, test_fields))
    auc, log_loss = (
        model.compute_auc(test_labels, logits),
        model.compute_log_loss(test_labels, logits),
    )
    print(f"test AUC {auc:.4f}, log loss {log_loss:.4f}")
    program_directory = output_directory / "program"
    export_program(program_directory, graph, state[0], id_maps, fields)
    first_scores = load_scorer(program_directory)(test_fields[:3])
    print(f"{program_directory} scores the first test rows as {first_scores}")
    return expit(logits)


def main(table, output_directory, *, label=None, epochs=None, new_data=False):
    """Train on `table`, export the program, and return the probabilities of the held-out rows."""
    with ocp.CheckpointManager(
        output_directory.absolute() / "checkpoints",
        options=ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False),
        item_handlers=ocp.StandardCheckpointHandler(),
    ) as checkpoints:
        return train_and_export(table, output_directory, checkpoints, label, epochs, new_data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    flag = argparse.BooleanOptionalAction
    parser.add_argument(
        "file", nargs="?", type=Path, help="CSV, TSV or Parquet; default: synthetic"
    )
    parser.add_argument("--label", help="the column of 0 and 1: a name, or a number if no header")
    parser.add_argument("--out", type=Path, default=Path("runs/click"))
    parser.add_argument("--epochs", type=int, help="including earlier runs; default: 2 per file")
    parser.add_argument("--new-data", action="store_true", help="continue --out on another file")
    parser.add_argument("--header", action=flag, help="whether the first row names the columns")
    parser.add_argument("--strip", action=flag, help="whether to remove whitespace around cells")
    parser.add_argument("--delimiter", help="default: detected")
    parser.add_argument("--encoding", help="default: detected")
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("header", "strip", "delimiter", "encoding")}
    try:
        table = read_clicks(args.file, args.label, **options) if args.file else generate_clicks()
        main(table, args.out, label=args.label, epochs=args.epochs, new_data=args.new_data)
    except (ValueError, OSError) as error:
        parser.exit(1, "error: " + re.sub(r"`(\w+)=`", r"--\1", f"{error}\n"))
