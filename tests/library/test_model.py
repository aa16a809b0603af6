"""`Model`: input validation, accepted input types, and saving and loading."""

import json

import numpy as np
import pytest

import ctxrec
from ctxrec import InputError
from tests.library.helpers import build_log, generate_events, get_item_ids


@pytest.fixture(scope="module")
def model():
    return ctxrec.fit({"algorithm": "item_knn"}, build_log(generate_events(0)))


def create_segmented_config(similarity):
    return {"algorithm": "item_knn", "segmentation": {"factor": "hour", "similarity": similarity}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"algorithm": "als"}, "'als'.*'item_knn'"),
        ({"algorithm": "item_knn", "k": 0}, r"\.k: "),
        ({"algorithm": "popular", "k": 3}, r"\.k: Extra"),
        ({"algorithm": "item_knn", "decay": {}}, "half_life_days: Field required"),
        ({"algorithm": "rating_knn", "previous_years": 1}, "needs window_days"),
        (
            create_segmented_config({"labels": ["1", "2"], "matrix": [[1, 0]]}),
            "2 rows of 2 numbers",
        ),
        (create_segmented_config({"labels": ["1", "1"], "matrix": [[1, 0], [0, 1]]}), "distinct"),
        (
            create_segmented_config({"labels": ["1"], "matrix": [[-1]]}),
            "greater than or equal to 0",
        ),
    ],
)
def test_invalid_config_error_names_the_field(config, message):
    with pytest.raises(InputError, match=message):
        ctxrec.fit(config, build_log([]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be"),
        ({"at": "soon"}, "not a time"),
        ({"history": [{"item": "i1"}]}, "needs item_id"),
        ({"filters": {"colour": "red"}}, "colour"),
    ],
)
def test_invalid_request_is_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        model.recommend("u1", **options)


@pytest.mark.parametrize("field", ["history", "exclude", "candidates", "similar_to"])
def test_id_list_accepts_scalar_and_array(model, field):
    item = model.recommend("u1")[0].item_id
    expected = model.recommend("u1", **{field: [item]})

    assert model.recommend("u1", **{field: item}) == expected != model.recommend("u1")
    assert model.recommend("u1", **{field: np.array([item, item])})[0][0] == expected[0][0]


def test_load_rejects_invalid_or_truncated_file(model, tmp_path):
    model.save(path := tmp_path / "model.npz")
    saved = path.read_bytes()

    for content in (b"", b"user_id,item_id\n", saved[: len(saved) // 2]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a saved ctxrec model"):
            ctxrec.Model.load(path)


def test_load_rejects_newer_format(model, tmp_path):
    header, arrays = model.to_arrays()
    np.savez(tmp_path / "model.npz", header=json.dumps({**header, "format": 99}), **arrays)

    with pytest.raises(InputError, match="needs a newer ctxrec"):
        ctxrec.Model.load(tmp_path / "model.npz")


def test_log_accepts_path_and_column_dict(tmp_path):
    (path := tmp_path / "events.csv").write_text("user,item,time\na,x,1e9\na,y,1e9\nb,x,1e9\n")
    table = {"user": ["a", "a", "b"], "item": ["x", "y", "x"], "time": [10**9] * 3}

    for source in (path, table):
        assert ctxrec.describe(source)["users"] == 2
        ctxrec.fit({"algorithm": "item_knn"}, source).save(tmp_path / "model.npz")
        [recommendation] = ctxrec.Model.load(tmp_path / "model.npz", source).recommend("b")
        assert (recommendation.item_id, recommendation.source) == ("y", "model")


def test_invalid_item_error_names_the_row(model):
    with pytest.raises(InputError, match="item 1: colour"):
        model.with_items([{"item_id": "i1"}, {"item_id": "i2", "colour": "red"}])


@pytest.mark.parametrize(
    ("value", "other_value"), [(True, False), (np.True_, np.False_), (2.0, 3.0)]
)
def test_request_and_log_convert_context_values_equally(value, other_value):
    columns = ["a", "a", "b", "b"], ["x", "y", "x", "z"], [1, 2, 3, 4]
    log = ctxrec.Interactions.from_arrays(
        *columns, context={"key": [other_value, other_value, value, value]}
    )
    segmentation = {"factor": "key", "similarity": "identity", "apply_to": "matrix"}
    model = ctxrec.fit({"algorithm": "item_knn", "segmentation": segmentation, "fill": False}, log)

    def recommend_in_context(context_value):
        return set(get_item_ids(model.recommend(history=["x"], context={"key": context_value})))

    assert (recommend_in_context(value), recommend_in_context(other_value)) == ({"z"}, {"y"})


def test_load_reads_log_in_model_time_zone(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("user_id,item_id,timestamp\nu,x,2024-01-05 12:00:00\n")
    log = ctxrec.read(path, timezone="Asia/Tokyo")
    ctxrec.fit({"algorithm": "popular"}, log).save(tmp_path / "model.npz")

    assert ctxrec.Model.load(tmp_path / "model.npz", path).log.time == log.time


def test_popular_similar_items_rank_same_category_first():
    log = ctxrec.Interactions.from_arrays(list("abcaba"), list("xxxyyz"), range(6))
    items = [{"item_id": item_id, "categories": ["c"]} for item_id in "zw"]
    model = ctxrec.fit({"algorithm": "popular"}, log).with_items(items)

    ranking = [entry[:3] for entry in model.recommend(similar_to="w")]

    assert ranking == [(item_id, 0, "popular") for item_id in "zxy"]
