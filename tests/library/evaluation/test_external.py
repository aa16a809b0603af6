"""An external recommender, evaluated beside the built-in models."""

import io
import threading
from collections import Counter

import pytest

import ctxrec
from ctxrec.evaluation import external
from ctxrec.evaluation.trec import write_trec
from tests.support.logs import DAY, START, create_log, generate_genre_log

LOG = generate_genre_log(users=120)
POPULAR = {"algorithm": "popular"}
CUT = START + 500 * DAY


class MostPopular:
    """Ranks as `popular` does. `fit` accumulates, so reuse across folds would show."""

    def __init__(self):
        self.counts = {}

    def fit(self, events):
        for item_id, count in sorted(Counter(events["item_id"].to_pylist()).items()):
            self.counts[item_id] = self.counts.get(item_id, 0) + count

    update = fit

    def rank(self, queries, n):
        item_ids = sorted(self.counts, key=self.counts.get, reverse=True)
        for query in queries:
            seen = set(query.history["item_id"].to_pylist())
            yield [item_id for item_id in item_ids if item_id not in seen][:n]


class Stub:
    """Delegates to functions, which a deep copy shares."""

    def __init__(self, rank, fit=lambda events: None):
        self.rank, self.fit = rank, fit


@pytest.mark.parametrize(
    "protocol",
    [
        {"kind": "leave_last_out"},
        {"kind": "last_of_each_user"},
        {"kind": "time_split", "cut": CUT, "folds": 2, "max_cases": 150},
        {"kind": "time_split", "cut": CUT, "updates": 6},
        {"kind": "window", "start": CUT, "end": CUT + 100 * DAY},
    ],
    ids=str,
)
def test_equivalent_recommender_has_the_metrics_of_the_built_in_model(protocol, monkeypatch):
    monkeypatch.setattr(external, "MAX_BATCH_QUERIES", 50)
    report = ctxrec.evaluate(
        LOG,
        models=[POPULAR],
        protocol=protocol,
        cutoffs=[20],
        recommenders={"custom": MostPopular()},
    )
    built_in, custom = report.runs
    for name in built_in.metrics.keys() - {"auc", "auc@20"}:
        assert custom.metrics[name] == pytest.approx(built_in.metrics[name]), name
        assert custom.intervals.get(name) == built_in.intervals.get(name)
    assert custom.metrics["recall@20"] > 0
    assert custom.metrics["auc"] == pytest.approx(built_in.metrics["auc"], abs=0.005)
    assert (custom.by_context, custom.by_fold) == (built_in.by_context, built_in.by_fold)
    assert (custom.label, custom.gain.label, custom.gain.value) == ("custom", "popular", 0)
    assert report.winner is None


def test_recommender_receives_training_events_and_queries_without_targets():
    log = ctxrec.Interactions.from_arrays(
        ["a", "a", "a", "b"],
        ["x", "y", "z", "x"],
        [10, 20, 7_200, 15],
        event_types=["purchase", "dislike", "view", None],
        ratings=[4, None, 5, None],
        context={"device": ["phone", None, "tablet", "phone"]},
    )
    tables, queries = [], []
    stub = Stub(lambda batch, n: queries.extend(batch) or [["z"]], lambda t: tables.append(t))
    report = ctxrec.evaluate(
        log, models=[POPULAR], protocol="last_of_each_user", recommenders={"stub": stub}
    )
    [training], [query] = tables, queries
    assert training.drop(["weight"]).to_pydict() == {
        "user_id": ["a", "a", "b"],
        "item_id": ["x", "y", "x"],
        "timestamp": [10, 20, 15],
        "event_type": ["purchase", "dislike", "view"],
        "rating": [4, None, None],
        "context.device": ["phone", None, "phone"],
    }
    assert [weight > 0 for weight in training["weight"].to_pylist()] == [True, False, True]
    assert query.history.to_pylist() == training.to_pylist()[:2]
    assert (query.user_id, query.at) == ("a", 7_200)
    assert (query.context["device"], query.context["hour"]) == ("tablet", "2")
    assert report.run(2).metrics["recall"] == report.run(2).metrics["auc"] == 1


def test_recommender_runs_on_each_swept_protocol_and_can_win(tmp_path):
    log = create_log(*((f"u{n // 2}", str(n), n) for n in range(200)))
    successor = Stub(lambda batch, n: [[int(q.history["item_id"][-1].as_py()) + 1] for q in batch])
    plan = {"models": [POPULAR], "grid": {"protocol.seed": [0, 1], "fill": [True]}}
    report = ctxrec.evaluate(log, plan, recommenders={"next id": successor}, store=tmp_path)
    actual = [(run.number, run.split, run.swept) for run in report.runs[2:]]
    assert actual == [(3, 0, {"protocol.seed": 0}), (4, 1, {"protocol.seed": 1})]
    assert "Winner: run 3 (next id)" in str(report)
    assert [row["recall"] for row in report.rows(["algorithm=external"])] == [1, 1]
    with pytest.raises(ctxrec.InputError, match="run 3 is an external recommender"):
        write_trec(log, report, 3, io.BytesIO(), io.BytesIO())
    # A checkpoint must not hide a change of the recommender's code.
    empty = Stub(lambda batch, n: [[]] * len(batch))
    report = ctxrec.evaluate(log, plan, recommenders={"next id": empty}, store=tmp_path)
    assert report.run(3).metrics["recall"] == 0


def create_constant_stub(ranking):
    return Stub(lambda queries, n: [ranking] * len(queries))


@pytest.mark.parametrize(
    ("recommender", "message"),
    [
        (MostPopular, "expected an instance"),
        (object(), "no method `fit`"),
        (Stub(rank=None), "no method `rank`"),
        (Stub(lambda queries, n: None), "returned None, not one list per query"),
        (Stub(lambda queries, n: [["i1"]]), r"returned 1 lists for \d+ queries"),
        (create_constant_stub("i1"), r"user 'u\d+', rank returned 'i1', not a list"),
        (create_constant_stub({"i1"}), "not a list of item ids"),
        (create_constant_stub([7]), "'7', which is not an item id"),
        (create_constant_stub([("i1", 0.5)]), "0.5.*not an item id"),
        (create_constant_stub(["i1", "i2", "i1"]), "item 'i1' 2 times"),
        (create_constant_stub(LOG.items.ids[:6]), "6 items, more than n=5"),
    ],
)
def test_invalid_recommender_error_names_the_cause(recommender, message):
    with pytest.raises(ctxrec.InputError, match=rf"recommenders\['custom'\]: .*{message}"):
        ctxrec.evaluate(LOG, models=[POPULAR], recommenders={"custom": recommender})


def test_uncopyable_recommender_is_rejected():
    recommender = MostPopular()
    recommender.lock = threading.Lock()
    with pytest.raises(ctxrec.InputError, match="each fold needs a deep copy"):
        ctxrec.evaluate(LOG, models=[POPULAR], recommenders={"custom": recommender})


def test_updates_require_an_update_method():
    protocol = {"kind": "time_split", "updates": 1}
    recommenders = {"custom": create_constant_stub([])}
    with pytest.raises(ctxrec.InputError, match="no method `update`"):
        ctxrec.evaluate(LOG, models=[POPULAR], protocol=protocol, recommenders=recommenders)


def test_plan_cannot_name_a_recommender():
    """A plan is also the body of `POST /evaluate`."""
    with pytest.raises(ctxrec.InputError, match="recommenders: Extra inputs"):
        ctxrec.evaluate(LOG, {"recommenders": {"custom": "module.Class"}})
