"""The promotion gate: a champion/challenger test that a new version must pass to go live.

A stored version was fitted on the events that would test it. To avoid that leakage, both sides are
fitted only on the events up to a cut time, and evaluated on the later ones.
"""

from typing import Any

from ctxrec.config import ModelConfig, parse_config
from ctxrec.data.aggregates import SAMPLE_EVENTS
from ctxrec.data.interactions import Interactions
from ctxrec.data.partitioned import Log
from ctxrec.errors import InputError
from ctxrec.evaluation.model_comparison import (
    CUTOFF,
    ModelComparison,
    compare_models,
    create_cases_after,
    get_recent_cut,
)
from ctxrec.fitting import fit
from ctxrec.model import Model
from ctxrec_service.jobs.context import JobContext
from ctxrec_service.models.repository import VersionMetadata
from ctxrec_service.models.snapshot import Snapshot, Watermark, load_snapshot_at

MIN_CASES = 30
# With this many test cases newer than the live version, it is evaluated without a refit.
_MIN_UNSEEN_CASES = 4 * MIN_CASES


async def check_gate(
    job: JobContext,
    live: VersionMetadata,
    live_model: Model,
    config: ModelConfig,
    snapshot: Snapshot,
    *,
    reuse_weights: bool,
) -> dict[str, Any]:
    """Compares `config`, fitted on `snapshot`, with the live version by NDCG.

    `reuse_weights` says that the new version will take its weights from `live_model`.

    Returns:
        The `gate` field of the job's result.

    Raises:
        InputError: The new version is significantly worse. The message gives both scores.
    """
    interactions, live_config = snapshot.interactions, parse_config(live.config)
    sample = interactions.gather(SAMPLE_EVENTS)
    cut, previous = get_recent_cut(sample), None
    unseen_after = max(cut, live.data_through or cut)
    if len(create_cases_after(sample, cut)) < MIN_CASES:
        return {"verdict": f"Promoted untested: fewer than {MIN_CASES} users have recent events"}
    if live_config != config:
        # Both get the same events, or newer data could hide a worse config.
        incumbent = fit(live_config, _take_until(interactions, cut), validate=False)
    elif len(create_cases_after(sample, unseen_after)) >= _MIN_UNSEEN_CASES:
        # Neither the live version nor its weights were fitted on these targets.
        cut, incumbent = unseen_after, live_model
        previous = live_model if reuse_weights else None
    else:
        watermark = Watermark(live.revision, live.highest_event_id)
        live_snapshot = await load_snapshot_at(
            job.database, job.dataset_id, watermark, job.settings
        )
        incumbent = fit(live_config, _take_until(live_snapshot.interactions, cut), validate=False)
    challenger = fit(config, _take_until(interactions, cut), previous=previous, validate=False)
    cases = create_cases_after(sample, cut)
    return _check_comparison(compare_models(incumbent, challenger, cases))


def _take_until(log: Log, cut: float) -> Log:
    return log.transform(Interactions.take_until, cut)


def _check_comparison(comparison: ModelComparison) -> dict[str, Any]:
    scores = (
        f"NDCG@{CUTOFF} {comparison.challenger:.4f} against the live version's "
        f"{comparison.incumbent:.4f}, on the recent events of {comparison.case_count} users"
    )
    if comparison.challenger_is_worse:
        raise InputError(
            f"The promotion gate rejected the new version: {scores}. "
            "PUT with gate=false overrides it."
        )
    return {
        "verdict": f"Promoted: {scores}",
        "cases": comparison.case_count,
        "live": comparison.incumbent,
        "new": comparison.challenger,
    }
