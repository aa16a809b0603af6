"""Client operations on evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from ctxrec.client.base import (
    BaseClient,
    FilePath,
    PagedQuery,
    RequestFlow,
    Transfer,
    quote_segment,
)
from ctxrec.client.transports import operation, paginated
from ctxrec.client.types import Job, Json


class EvaluationOperations(BaseClient):
    @operation
    def evaluate(self, plan: Mapping[str, Any] | None = None) -> RequestFlow[Job]:
        """Starts an evaluation.

        With no `plan`, it compares the default models and ablates context.
        """
        return self._request("POST", "/evaluate", plan or {}, idempotent=False)

    @paginated
    def evaluations(self, *, status: str | None = None) -> PagedQuery[Job]:
        """Yields the dataset's evaluations, newest first. Their results omit `runs`."""
        return PagedQuery("/evaluate", "evaluations", {"status": status})

    @operation
    def get_evaluation(self, job_id: str) -> RequestFlow[Job]:
        """Returns an evaluation's job, whose result is the report."""
        return self._request("GET", _get_evaluation_path(job_id), dataset_scoped=False)

    @operation
    def evaluation_runs(
        self, job_id: str, *, where: Sequence[str] = (), sort: str | None = None
    ) -> RequestFlow[list[Json]]:
        """Returns the runs that match `where` (such as `k=10`), ordered by `sort` (`-recall`)."""
        path = _get_evaluation_path(job_id, "/runs")
        response = yield from self._request(
            "GET", path, dataset_scoped=False, where=where, sort=sort
        )
        return list(response["runs"])

    @operation
    def download_runs(
        self, job_id: str, path: FilePath, *, where: Sequence[str] = (), sort: str | None = None
    ) -> RequestFlow[None]:
        """Saves `evaluation_runs` as CSV."""
        route, file = _get_evaluation_path(job_id, "/runs"), Transfer(Path(path))
        return self._request(
            "GET", route, dataset_scoped=False, download=file, where=where, sort=sort, format="csv"
        )

    @operation
    def repeat_evaluation(self, job_id: str) -> RequestFlow[Job]:
        """Starts the same plan on the same events."""
        return self._request(
            "POST", _get_evaluation_path(job_id, "/repeat"), dataset_scoped=False, idempotent=False
        )

    @operation
    def export_trec(self, job_id: str, run: int = 1) -> RequestFlow[Job]:
        """Starts a job that writes the TREC files of an evaluation's run."""
        return self._request(
            "POST",
            _get_evaluation_path(job_id, "/trec"),
            dataset_scoped=False,
            idempotent=False,
            run=run,
        )

    @operation
    def download_trec(
        self, job_id: str, file: Literal["run", "qrels"], path: FilePath
    ) -> RequestFlow[None]:
        """Saves a file of the job that `export_trec` started."""
        route = f"/evaluate/trec/{quote_segment(job_id)}/{file}"
        return self._request("GET", route, dataset_scoped=False, download=Transfer(Path(path)))


def _get_evaluation_path(job_id: str, suffix: str = "") -> str:
    return f"/evaluate/{quote_segment(job_id)}{suffix}"
