"""The `jobs` commands."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.options import ConnectionOptions, LimitOption
from ctxrec_service.cli.output import format_timestamp, print_fields, print_table

if TYPE_CHECKING:
    from ctxrec.client.types import Job

app = create_command_group("List, wait for and cancel background jobs.")


@app.command("list")
@command
def list_jobs(
    connection: ConnectionOptions,
    kind: Annotated[str | None, Option(help="Job type, e.g. import, build or evaluation.")] = None,
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] | None = None,
    limit: LimitOption = 20,
) -> None:
    """List the dataset's jobs, newest first."""
    jobs = list(islice(connection.client.jobs(kind=kind, status=status), limit))
    connection.print_result(jobs, lambda _: print_table(map(_format_row, jobs)))


@app.command("show")
@command
def show_job(job: str, connection: ConnectionOptions) -> None:
    """Show a job; --json includes its result."""
    connection.print_result(connection.client.get_job(job), _print_job)


@app.command("wait")
@command
def wait_for_job(job: str, connection: ConnectionOptions) -> None:
    """Wait for a job; exit with 1 unless it succeeds."""
    finished_job = connection.wait_for_job(connection.client.get_job(job), f"Job {job}")
    connection.print_result(finished_job, _print_job)


@app.command("cancel")
@command
def cancel_job(job: str, connection: ConnectionOptions) -> None:
    """Cancel a queued or running job."""
    connection.print_result(connection.client.cancel_job(job), _print_job)


@app.command("download")
@command
def download_job_output(
    job: str, file: Annotated[Path, Argument(dir_okay=False)], connection: ConnectionOptions
) -> None:
    """Download rejected rows or exported recommendations."""
    if connection.client.get_job(job)["kind"] == "import":
        connection.client.download_rejected(job, file)
    else:
        connection.client.download_recommendations(job, file)
    connection.print_saved_file(file)


def _format_row(job: Job) -> dict[str, object]:
    progress = f" {job['progress']:.0%}" if job["status"] == "running" else ""
    return {
        "Job": job["id"],
        "Kind": job["kind"],
        "Model": job["model"],
        "Status": job["status"] + progress,
        "Created": format_timestamp(job["created_at"]),
        "Finished": format_timestamp(job["finished_at"]),
        "Error": job["error"],
    }


def _print_job(job: Job) -> None:
    print_fields(_format_row(job) | {"Dataset": job["dataset"], "Attempts": job["attempts"]})
