"""The replay protocol: a global time split, with each later event predicted from its history."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import csv

import ctxrec
from ctxrec.data.interactions import Interactions
from ctxrec.evaluation.cases import Cases

TEST_FRACTION, MAX_TEST_EVENTS = 0.1, 50_000
MAX_CASES, MAX_CASES_PER_USER = 5_000, 20


class ReplaySplit(NamedTuple):
    training: Interactions
    cases: Cases


def read_in_file_order(path: Path, timezone: str) -> Interactions:
    """Numbers users by first appearance, which reproduces the baselines' sample of test cases."""
    convert_options = csv.ConvertOptions(
        column_types={"user_id": pa.string(), "item_id": pa.string()}
    )
    table = csv.read_csv(path, convert_options=convert_options)
    user_codes = table["user_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    ids = pa.array(np.char.zfill(user_codes.astype(str), 10))
    return ctxrec.read(table.drop(["user_id"]).append_column("user_id", ids), timezone=timezone)


def add_logs_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", metavar="FILE[@ZONE]", help="CSV, times in seconds")


def read_logs(arguments: list[str]) -> Iterator[tuple[str, Interactions]]:
    """Yields the name and the log of each `FILE[@ZONE]`."""
    for argument in arguments:
        filename, _, timezone = argument.partition("@")
        path = Path(filename)
        yield path.name.partition(".")[0], read_in_file_order(path, timezone or "UTC")


def get_cut_timestamp(log: Interactions) -> float:
    return float(np.sort(log.time)[-min(int(len(log) * TEST_FRACTION), MAX_TEST_EVENTS)])


def create_replay_split(
    log: Interactions, repeats: bool, max_cases: int = MAX_CASES
) -> ReplaySplit:
    train_mask, user = log.time < get_cut_timestamp(log), log.user
    eligible_mask = ~train_mask & (log.time > log.time[log.indptr[user]])
    if not repeats:
        pair = user.astype(np.int64) * log.item_count + log.item
        eligible_mask &= np.isin(np.arange(len(log)), np.unique(pair, return_index=True)[1])
    rows = np.random.RandomState(0).permutation(np.flatnonzero(eligible_mask))
    by_user = np.argsort(user[rows], kind="stable")
    index_within_user = np.empty(len(rows), np.int64)
    sorted_users = user[rows][by_user]
    index_within_user[by_user] = np.arange(len(rows)) - np.searchsorted(sorted_users, sorted_users)
    targets = rows[index_within_user < MAX_CASES_PER_USER][:max_cases]
    return ReplaySplit(log.take(train_mask), Cases.from_events(log, np.sort(targets)))
