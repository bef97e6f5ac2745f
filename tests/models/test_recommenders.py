import importlib
import json
from pathlib import Path

import jax
import pytest

MODELS = Path(__file__).parents[2] / "models"


@pytest.fixture
def import_script(monkeypatch):
    """Return a function that imports a script from `models/` and overrides its constants."""
    monkeypatch.syspath_prepend(MODELS)

    def import_module(name, **constants):
        module = importlib.import_module(name)
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        return module

    return import_module


def test_two_towers_exceed_the_recall_of_popular_items(import_script):
    towers = import_script("two_tower", FEATURES=8, BATCH_SIZE=256)
    recalls = towers.main(towers.generate_histories(128, 300), 10, jax.devices()[:1])
    assert recalls["two towers"] > 1.5 * recalls["popular items"] > 0.15


def test_sasrec_predicts_the_next_item(import_script):
    sasrec = import_script(
        "sasrec", FEATURES=8, BLOCKS=1, NUM_SAMPLED=16, DROPOUT=0, LEARNING_RATE=0.03
    )
    # All batches have the same shape, and a random ranking has a hit rate of 0.1.
    histories = [items[:7] for items in sasrec.generate_histories(200, 100) if len(items) > 7]
    assert sasrec.main(histories[:140], 10) > 0.6


def test_two_towers_resume_only_on_the_same_data_and_seed(import_script, tmp_path, capsys):
    towers = import_script("two_tower", FEATURES=8, BATCH_SIZE=256)
    histories, devices = towers.generate_histories(128, 300), jax.devices()[:1]
    with towers.open_checkpoints(tmp_path) as checkpoints:
        recalls = towers.main(histories, 1, devices, 0, checkpoints)
    with towers.open_checkpoints(tmp_path) as checkpoints:
        for data, seed, option in [(histories[::-1], 0, "--data"), (histories, 1, "--seed")]:
            with pytest.raises(ValueError, match=f"different {option}"):
                towers.main(data, 2, devices, seed, checkpoints)
        assert towers.main(histories, 1, devices, 0, checkpoints) == recalls

    # Release 8591d12 saved no metadata.
    path = tmp_path / "1" / "_CHECKPOINT_METADATA"
    path.write_text(json.dumps({**json.loads(path.read_text()), "custom_metadata": {}}))
    with towers.open_checkpoints(tmp_path) as checkpoints:
        assert towers.main(histories, 1, devices, 0, checkpoints) == recalls
    assert "cannot be verified" in capsys.readouterr().out


RATINGS = [(9, 70, 20), (9, 5, 3), (3, 70, 1), (3, 8, 2), (4, 5, 7), (9, 5, 29)]


def write_ratings(path, header, template):
    lines = [
        template.format(index=index, user=user, item=item, day=day, time=10**9 + day)
        for index, (user, item, day) in enumerate(RATINGS)
    ]
    path.write_text("\n".join([header] * bool(header) + lines) + "\n")


@pytest.mark.parametrize(
    ("name", "header", "template"),
    [
        ("u.data", "", "{user}\t{item}\t4\t{time}"),
        ("ratings.dat", "", "{user}::{item}::4.5::{time}"),
        ("ratings.csv", "userId,movieId,rating,timestamp", "{user},{item},4.5,{time}"),
        ("ratings.csv", ",userId,movieId,rating,timestamp", "{index},{user},{item},4.5,{time}"),
        ("ratings.csv", ",0,1,2,3", "{index},{user},{item},4.5,{time}"),
        ("ratings.csv", "Timestamp;MovieID;Rating;UserID", "{time};{item};4,5;{user}.0"),
        ("ratings.csv", "user,item,date", "{user},{item},2001-09-{day:02} 12:00:00"),
        (
            "ml-100k.inter",
            "user_id:token\titem_id:token\trating:float\ttimestamp:float",
            "{user}\t{item}\t4\t{time}.0",
        ),
    ],
)
def test_each_layout_of_movielens_is_read(import_script, tmp_path, name, header, template):
    write_ratings(tmp_path / name, header, template)
    histories = import_script("movielens").read_histories(tmp_path)
    assert [history.tolist() for history in histories] == [[2, 1], [0], [0, 2]]


@pytest.mark.parametrize(
    ("header", "template", "message"),
    [
        ("", "{index},{user},{item},4,{time}", "Add a header"),
        ("", "{index},{user},4", "Add a header"),
        ("", "{time},{user},4,{item}", "Add a header"),
        ("", "{user},4,{item},{time}", "Add a header"),
        ("person,film", "{user},{item}", "one user column"),
        ("user,item,when", "{user},{item},{time}", "one timestamp column"),
        ("user,item,date", "{user},{item},01/{day:02}/2001", "invalid timestamp.*/2001"),
        ("user,item,rating", "{user},,4", "row 1 has no item"),
        ("user,item\n1,2\nseven", "{user},{item}", "ratings.csv:3"),
    ],
)
def test_ambiguous_movielens_files_raise(import_script, tmp_path, header, template, message):
    write_ratings(tmp_path / "ratings.csv", header, template)
    with pytest.raises(ValueError, match=message):
        import_script("movielens").read_histories(tmp_path)
