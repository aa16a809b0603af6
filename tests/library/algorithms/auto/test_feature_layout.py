"""Stored weights are matched to features by name, and a feature group needs only registering."""

from dataclasses import dataclass

import numpy as np
import pytest

import ctxrec
from ctxrec.algorithms.auto.features.base import NO_ITEM, Attribution, Feature, FeatureGroup
from ctxrec.algorithms.auto.features.layout import FEATURE_GROUPS
from ctxrec.algorithms.auto.reranker import RerankerWeights
from ctxrec.data.archive import join_arrays, split_arrays

AUTO = {"algorithm": "auto"}
START, DAY = 1_700_000_000, 86_400
GENRE_COUNT = 10
USERS = range(50)
GENRE_REASON = {"kind": "context", "context": {"genre": "preferred"}}


@dataclass(frozen=True, eq=False)
class GenreMatch(FeatureGroup):
    """The fraction of the history that has the candidate's genre, which is encoded in its id."""

    key = "genre_match"
    query_feature_names = ("genre.distinct_count",)
    genres: np.ndarray

    @classmethod
    def fit(cls, inputs):
        return cls(np.array(inputs.log.items.ids, int) % GENRE_COUNT)

    @classmethod
    def declare_features(cls, stats):
        return [Feature("genre.match", "taste")]

    def compute(self, batch, candidates, output):
        indptr = batch.history.indptr
        for query, items in enumerate(candidates):
            history = batch.history.item[indptr[query] : indptr[query + 1]]
            counts = np.bincount(self.genres[history], minlength=GENRE_COUNT)
            fractions = counts[self.genres[items]] / max(len(history), 1)
            output.features[query, output.offset] = fractions * (items != NO_ITEM)
            output.query_features[query, output.query_offset] = np.count_nonzero(counts)

    def attribute(self, query, attributions, stats):
        return Attribution(reasons=[(GENRE_REASON, attributions[0])])


@pytest.fixture(scope="module")
def log():
    """80% of a user's events are in one genre. Co-occurrences are too sparse to show which."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(1_200), 5)
    is_preferred = rng.random(len(users)) < 0.8
    genres = np.where(is_preferred, users, rng.integers(GENRE_COUNT, size=len(users))) % GENRE_COUNT
    items = rng.integers(100, size=len(users)) * GENRE_COUNT + genres
    timestamps = START + rng.integers(100 * DAY, size=len(users))
    return ctxrec.Interactions.from_arrays(users, items, timestamps)


@pytest.fixture(scope="module")
def model(log):
    """Fitted without GenreMatch."""
    model = ctxrec.fit(AUTO, log)
    assert model.summary()["validation"]["serving"] == "blend"
    return model


@pytest.fixture(params=["first", "last"])
def registered_group(request):
    FEATURE_GROUPS.insert(0 if request.param == "first" else len(FEATURE_GROUPS), GenreMatch)
    yield
    FEATURE_GROUPS.remove(GenreMatch)


def get_rankings(model, log, **options):
    """Passes each user's history explicitly, because a restored model has no log."""
    rankings = []
    for user in USERS:
        user_index = log.users.index[str(user)]
        items = log.item[log.indptr[user_index] : log.indptr[user_index + 1]]
        history = [log.items[item] for item in items]
        rankings.append(model.recommend(history=history, at=START + 100 * DAY, **options))
    return rankings


def get_scores(model, log):
    return {
        (user, entry.item_id): entry.score
        for user, ranking in zip(USERS, get_rankings(model, log), strict=True)
        for entry in ranking
    }


def compute_genre_precision(model, log):
    return np.mean([(int(item) - user) % GENRE_COUNT == 0 for user, item in get_scores(model, log)])


def restore_with_changes(model, change_scorer_state):
    header, arrays = model.to_arrays()
    state, changed_arrays = join_arrays(header["state"], arrays), {}
    change_scorer_state(state["scorer"])
    header["state"] = split_arrays(state, changed_arrays)
    return ctxrec.Model.from_arrays(header, changed_arrays)


def rotate_names(state):
    for key in "feature_names", "query_feature_names":
        state[key] = np.roll(state[key], 3).tolist()


def rotate_names_and_weights(state):
    def rotate(array, names_key):
        return np.roll(array[:, : len(state[names_key])], 3, axis=1)

    rotate_names(state)
    for index in range(2):  # the future and the past reranker
        weights = RerankerWeights(*state["rerankers"][index])
        state["rerankers"][index] = weights._replace(
            feature_weights=rotate(weights.feature_weights, "feature_names"),
            feature_bounds=rotate(weights.feature_bounds, "feature_names"),
            query_weights=rotate(weights.query_weights, "query_feature_names"),
            query_bounds=rotate(weights.query_bounds, "query_feature_names"),
        )


def test_feature_names_are_unique(model):
    layout = model.scorer.store.layout
    names = [*layout.feature_names, *layout.query_feature_names]
    assert sorted(names) == sorted(set(names)) != []
    assert len({group.key for group in FEATURE_GROUPS}) == len(FEATURE_GROUPS)


def test_stored_weights_are_mapped_by_feature_name(model, log):
    expected = get_rankings(model, log)
    assert get_rankings(restore_with_changes(model, rotate_names_and_weights), log) == expected
    assert get_rankings(restore_with_changes(model, rotate_names), log) != expected


@pytest.mark.parametrize("names_key", ["feature_names", "query_feature_names"])
def test_unknown_stored_feature_name_is_rejected(model, names_key):
    def rename_first_feature(state):
        state[names_key][0] = "removed.feature"

    with pytest.raises(ctxrec.InputError, match=r"unknown feature 'removed\.feature'"):
        restore_with_changes(model, rename_first_feature)


def test_registered_group_is_trained_served_explained_and_stored(
    model, log, registered_group, tmp_path
):
    extended = ctxrec.fit(AUTO, log)
    assert compute_genre_precision(extended, log) > compute_genre_precision(model, log) + 0.05

    explained = get_rankings(extended, log, explain=True)
    reasons = [reason for ranking in explained for reason in ranking[0].because]
    genre_reasons = [reason for reason in reasons if reason.items() >= GENRE_REASON.items()]
    assert len(genre_reasons) > len(USERS) / 2

    extended.save(tmp_path / "model.npz")
    assert get_rankings(ctxrec.Model.load(tmp_path / "model.npz"), log, explain=True) == explained


def test_model_stored_without_registered_group_ranks_the_same(
    model, log, registered_group, tmp_path
):
    model.save(tmp_path / "model.npz")
    loaded = ctxrec.Model.load(tmp_path / "model.npz")
    assert get_rankings(loaded, log, explain=True) == get_rankings(model, log, explain=True)
