"""Model files and evaluation checkpoints written by release 0.1.0."""

import shutil

import pytest

import ctxrec
from tests.compatibility.recorded import FIXTURES, assert_preserved, read_fixture

EXPECTED = read_fixture("library")


@pytest.fixture(scope="module")
def log():
    return ctxrec.read(FIXTURES / "events.jsonl.gz", settings=EXPECTED["settings"])


def assert_rankings_unchanged(model, name):
    rankings = [[item[:3] for item in model.recommend(**each)] for each in EXPECTED["requests"]]
    assert_preserved(rankings, EXPECTED["rankings"][name], name)


@pytest.mark.parametrize("name", EXPECTED["configs"])
def test_released_model_rankings_are_unchanged_after_load_and_save(name, log, tmp_path):
    model = ctxrec.Model.load(FIXTURES / "models" / f"{name}.npz", log)
    assert_preserved(model.summary(), EXPECTED["summaries"][name])
    assert_rankings_unchanged(model, name)
    model.save(tmp_path / "model.npz")
    assert_rankings_unchanged(ctxrec.Model.load(tmp_path / "model.npz", log), name)


def test_released_model_serves_every_kind_without_a_log(log):
    model, item_ids = ctxrec.Model.load(FIXTURES / "models" / "auto.npz"), log.items.ids[:2]
    for kind in ("trending", "new_items"):
        assert len(model.recommend(kind=kind, filters={"diversity": 0.5})) == 10
    ranking = model.recommend(history=item_ids, kind="buy_again")
    assert {item.item_id for item in ranking} == {*item_ids}
    together = model.recommend(similar_to=item_ids, kind="bought_together", at=0)
    assert together == model.recommend(similar_to=item_ids, at=0)


def test_rebuild_of_released_auto_model_retrains_with_its_config(log):
    previous = ctxrec.Model.load(FIXTURES / "models" / "auto.npz")
    rebuilt = ctxrec.fit(previous.config, log, previous=previous)
    fresh, request = ctxrec.fit(previous.config, log), EXPECTED["requests"][0]
    assert rebuilt.summary()["repeats"] is False
    assert rebuilt.recommend(**request) == fresh.recommend(**request)


def test_evaluation_reuses_every_released_checkpoint(log, tmp_path):
    def list_files():
        return {path.name: path.stat().st_mtime_ns for path in directory.iterdir()}

    directory = shutil.copytree(FIXTURES / "resume", tmp_path / "resume")
    files_before = list_files()
    report = ctxrec.evaluate(log, EXPECTED["plan"], store=directory)
    assert list_files() == files_before  # a recomputed run would add or replace a file
    assert_preserved(report.rows(), EXPECTED["rows"])
    assert report.run(report.winner.number).label in report.to_csv()
