"""The Typer application.

Command modules import heavy libraries inside their functions, to keep `ctxrec --help` fast.
"""

import typer

from ctxrec_service.cli import (
    datasets,
    evaluations,
    events,
    experiments,
    imports,
    items,
    jobs,
    keys,
    models,
    recommendations,
    scenarios,
    server,
    users,
)

app = typer.Typer(
    help="A self-hosted, context-aware recommendation service.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

app.command("serve")(server.run_service)
app.command("demo")(server.run_demo)
app.command("worker")(server.run_worker)
app.command("migrate")(server.migrate_database)

app.command("import")(imports.import_file)
app.command("export")(events.export_events)
app.command("describe")(datasets.describe_data)
app.command("evaluate")(evaluations.evaluate_models)
app.command("deploy")(evaluations.deploy_run)
app.command("rollback")(models.roll_back_model)
app.command("recommend")(recommendations.recommend_items)
app.command("recommend-all")(recommendations.export_recommendations)
app.command("similar")(recommendations.find_similar_items)
app.command("rerank")(recommendations.rerank_items)
app.command("why-not")(recommendations.explain_missing_item)
app.command("erase")(users.erase_user)
app.command("merge")(users.merge_users)

app.add_typer(datasets.app, name="datasets")
app.add_typer(events.app, name="events")
app.add_typer(items.app, name="items")
app.add_typer(users.app, name="users")
app.add_typer(models.app, name="models")
app.add_typer(scenarios.app, name="scenarios")
app.add_typer(evaluations.app, name="evaluations")
app.add_typer(jobs.app, name="jobs")
app.add_typer(experiments.app, name="experiments")
app.add_typer(keys.app, name="keys")
