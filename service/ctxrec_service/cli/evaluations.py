"""The `evaluations` commands, `evaluate` and `deploy`."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from ctxrec.errors import InputError
from ctxrec.evaluation.report_text import format_breakdown, format_report
from ctxrec_service.cli.command import command, create_command_group
from ctxrec_service.cli.evaluation_plan import PlanOptions
from ctxrec_service.cli.models import build_and_print_model
from ctxrec_service.cli.options import (
    ConnectionOptions,
    GateOption,
    LimitOption,
    NegativeTypeOption,
    OptionalSourceArgument,
    ReaderOptions,
    WaitOption,
    WeightOption,
)
from ctxrec_service.cli.output import format_timestamp, print_table, print_to_stderr, show_progress
from ctxrec_service.cli.parsing import drop_unset, parse_json_object, parse_key_numbers

if TYPE_CHECKING:
    from ctxrec.client.types import Job

app = create_command_group("List, show and repeat the dataset's evaluations.")

_JOB_HELP = "The evaluation's job id. Default: the latest successful evaluation."
JobArgument = Annotated[str | None, Argument(help=_JOB_HELP)]
TrecWriter = Callable[[int, Path, Path], None]
"""Takes a run number, and the paths of the TREC run and qrels files to write."""


@dataclass
class ReportOptions:
    """How to filter, sort, print and export the runs of an evaluation report."""

    sort: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Sort runs by a CSV column; -recall sorts descending."),
    ] = None
    where: Annotated[
        list[str] | None,
        Option(metavar="CONDITION", help="Filter runs, e.g. k=10 or 'recall>0.1'. Repeatable."),
    ] = None
    by: Annotated[
        str | None,
        Option(
            metavar="history|FACTOR",
            help="Break the metric down by history length or a context factor.",
        ),
    ] = None
    csv: Annotated[Path | None, Option(dir_okay=False, help="Write the runs to this file.")] = None
    trec: Annotated[
        str | None,
        Option(metavar="NAME", help="Export the first listed run to NAME.run and NAME.qrels."),
    ] = None

    def validate_paths(self) -> None:
        """Raises BadParameter if an output directory is missing. Call it before evaluating."""
        for flag, path in drop_unset(csv=self.csv, trec=self.trec).items():
            if not (directory := Path(path).parent).is_dir():
                message = f"directory {directory} does not exist"
                raise typer.BadParameter(message, param_hint=f"--{flag}")

    def write_report(
        self, connection: ConnectionOptions, report: Mapping[str, Any], write_trec: TrecWriter
    ) -> None:
        """Prints the selected runs of `report`, and writes the requested CSV and TREC files."""
        from ctxrec.evaluation.run_table import select_runs, to_csv

        try:
            report = select_runs(report, self.where or [], self.sort)
        finally:  # if --where or --sort is invalid, output all runs so the results are not lost
            if self.csv:
                self.csv.write_text(to_csv(report), "utf-8", newline="")
            connection.print_result(report, self._print_report)
        if self.trec and report["runs"]:
            run_number = report["runs"][0]["number"]
            write_trec(run_number, Path(f"{self.trec}.run"), Path(f"{self.trec}.qrels"))
            print_to_stderr(f"Saved run {run_number} to {self.trec}.run and {self.trec}.qrels.")

    def _print_report(self, report: Mapping[str, Any]) -> None:
        print(format_report(report, sys.stdout.isatty()))
        if self.by:
            print(f"\n{format_breakdown(report, self.by, sys.stdout.isatty())}")


@command
def evaluate_models(
    plan_options: PlanOptions,
    report_options: ReportOptions,
    reader_options: ReaderOptions,
    connection: ConnectionOptions,
    file: OptionalSourceArgument = None,
    weight: WeightOption = None,
    negative_type: NegativeTypeOption = None,
    resume: Annotated[
        Path | None,
        Option(file_okay=False, help="Checkpoint directory for finished runs. Requires FILE."),
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on. Requires FILE.")
    ] = None,
    wait: WaitOption = True,
) -> None:
    """Evaluate models offline on a local file or a dataset.

    Compares the models, and tests by ablation whether each context factor improves accuracy.
    """
    report_options.validate_paths()
    plan = plan_options.to_plan()
    if file is None:
        file_options = drop_unset(
            weight=weight, negative_type=negative_type, resume=resume, scheduler=scheduler
        )
        for name in file_options | reader_options.to_dict():
            flag = f"--{name.replace('_', '-')}"
            raise typer.BadParameter("this option needs a FILE argument", param_hint=flag)
        job = connection.wait_for_job(connection.client.evaluate(plan), "Evaluating", wait)
        _write_job_report(connection, report_options, job)
        return

    from ctxrec.evaluation import evaluator, trec
    from ctxrec.evaluation.plan import parse_plan

    parsed_plan = parse_plan(plan)
    settings = drop_unset(
        event_weights=parse_key_numbers(weight, "--weight"), negative_event_types=negative_type
    )
    interactions = reader_options.load_interactions(file, settings)
    with show_progress("Evaluating") as on_progress:
        report = evaluator.evaluate(
            interactions, parsed_plan, store=resume, scheduler=scheduler, progress=on_progress
        )

    def write_trec(run_number: int, run_path: Path, qrels_path: Path) -> None:
        with run_path.open("wb") as run_file, qrels_path.open("wb") as qrels_file:
            trec.write_trec(interactions, report, run_number, run_file, qrels_file)

    report_options.write_report(connection, report.model_dump(mode="json"), write_trec)


@command
def deploy_run(
    run: Annotated[str, Argument(help="A run number, or `winner`.")],
    connection: ConnectionOptions,
    name: Annotated[str, Option(help="The name of the model to build.")] = "default",
    job: Annotated[str | None, Option(help=_JOB_HELP)] = None,
    report: Annotated[
        Path | None,
        Option(dir_okay=False, help="A file with `evaluate --json` output, instead of --job."),
    ] = None,
    gate: GateOption = None,
    wait: WaitOption = True,
) -> None:
    """Build and deploy the config of an evaluation run."""
    if report:
        evaluation = parse_json_object(f"@{report}", "--report")
    else:
        evaluation = _wait_for_evaluation(connection, job)["result"] or {}
    runs = {str(entry["number"]): entry for entry in evaluation.get("runs", [])}
    winner = evaluation.get("winner")
    valid_runs = ", ".join(runs) or "none"
    if run == "winner" and not winner:
        raise InputError(f"the evaluation has no winner; deploy a run by its number: {valid_runs}")
    selected_run = runs.get(str(winner["number"]) if run == "winner" and winner else run)
    if selected_run is None:
        raise InputError(f"the evaluation has no run {run!r}; valid runs: {valid_runs}")
    print_to_stderr(f"Deploying run {selected_run['number']}: {selected_run['label']}")
    build_and_print_model(connection, name, selected_run["config"], gate, wait)


@app.command("list")
@command
def list_evaluations(connection: ConnectionOptions, limit: LimitOption = 20) -> None:
    """List the dataset's evaluations, newest first."""
    jobs = list(islice(connection.client.evaluations(), limit))
    connection.print_result(jobs, lambda _: print_table(map(_format_row, jobs)))


@app.command("show")
@command
def show_evaluation(
    report_options: ReportOptions, connection: ConnectionOptions, job: JobArgument = None
) -> None:
    """Show an evaluation's report."""
    report_options.validate_paths()
    _write_job_report(connection, report_options, _wait_for_evaluation(connection, job))


@app.command("repeat")
@command
def repeat_evaluation(
    report_options: ReportOptions,
    connection: ConnectionOptions,
    job: JobArgument = None,
    wait: WaitOption = True,
) -> None:
    """Rerun an evaluation on the same events."""
    report_options.validate_paths()
    rerun = connection.client.repeat_evaluation(_wait_for_evaluation(connection, job)["id"])
    rerun = connection.wait_for_job(rerun, "Evaluating", wait)
    _write_job_report(connection, report_options, rerun)


def _wait_for_evaluation(connection: ConnectionOptions, job_id: str | None) -> Job:
    """Returns evaluation `job_id` once it succeeds; if None, the latest successful evaluation."""
    if job_id is None:
        latest = next(connection.client.evaluations(status="succeeded"), None)
        if latest is None:
            raise InputError(
                f"dataset {connection.dataset} has no evaluation; run `ctxrec evaluate`"
            )
        job_id = latest["id"]
    job = connection.client.get_evaluation(job_id)
    return job if job["status"] == "succeeded" else connection.wait_for_job(job, "Evaluating")


def _write_job_report(
    connection: ConnectionOptions, report_options: ReportOptions, job: Job
) -> None:
    def download_trec(run_number: int, run_path: Path, qrels_path: Path) -> None:
        client = connection.client
        export = connection.wait_for_job(client.export_trec(job["id"], run_number), "Exporting")
        client.download_trec(export["id"], "run", run_path)
        client.download_trec(export["id"], "qrels", qrels_path)

    if not connection.json:
        print_to_stderr(f"Evaluation {job['id']}")
    report = {"id": job["id"], **(job["result"] or {})}
    report_options.write_report(connection, report, download_trec)


def _format_row(job: Job) -> dict[str, object]:
    report = job["result"] or {}
    verdicts, winner = report.get("verdicts", []), report.get("winner")
    return {
        "Job": job["id"],
        "Status": job["status"],
        "Created": format_timestamp(job["created_at"]),
        "Protocol": report and report["plan"]["protocol"]["kind"],
        "Events": report.get("data", {}).get("events"),
        "Winner": winner and winner["label"] + (" (tied)" if winner.get("tied_with") else ""),
        "Helpful factors": [entry["factor"] for entry in verdicts if entry["verdict"] == "helps"],
        "Error": job["error"],
    }
