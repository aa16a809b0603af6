"""The `recommend`, `similar`, `rerank`, `why-not` and `recommend-all` commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ctxrec.text import format_cell
from ctxrec_service.cli.command import command
from ctxrec_service.cli.options import ConnectionOptions, ContextOption, repeatable_option
from ctxrec_service.cli.output import print_line, print_table, print_to_stderr
from ctxrec_service.cli.parsing import (
    drop_unset,
    parse_json_object,
    parse_key_numbers,
    parse_key_values,
    parse_value,
)

if TYPE_CHECKING:
    from ctxrec.client.types import Reason, Recommendations, WhyNot

_MAX_DISPLAYED_REASONS = 3
_FILL_REASON_MESSAGES = {
    "not_built": "the model is not built yet (see `ctxrec models build`)",
    "no_history": "the user has no history",
    "too_few_scores": "the model scored too few items",
}
_WHY_NOT_MESSAGES = {
    "recommended": "is recommended at rank {rank}",
    "ranked": "is outside the top n, at rank {rank}",
    "seen": "is excluded: it is already in the user's history",
    "disliked": "is excluded: the user gave it negative feedback or returned it",
    "ignored": "is excluded: the user has not responded to its impressions",
    "excluded": "is excluded by the request",
    "unavailable": "is unavailable at the requested time",
    "filtered": "does not match the filters",
    "capped": "exceeds the limit per category or attribute",
    "no_score": "has no score for this user",
    "unknown": "is in neither the model nor the catalogue",
}


ModelOption = Annotated[
    str | None, Option(help="The model name. Default: the model assigned to the user.")
]
AtOption = Annotated[
    str | None, Option(metavar="TIME", help="The time to recommend for. Default: now.")
]
ScenarioOption = Annotated[str | None, Option(help="A stored or built-in scenario.")]
BoostOption = Annotated[
    list[str] | None, repeatable_option("A `factor`, with `categories` or `where`.", "JSON")
]


@dataclass
class RuleOptions:
    """The fields that a scenario and a request share."""

    n: Annotated[
        int | None, Option("-n", "--n", help="The number of items to return. Default: 10.")
    ] = None
    model: ModelOption = None
    category: Annotated[
        list[str] | None, Option(help="Return only items in any of these categories. Repeatable.")
    ] = None
    where: Annotated[str | None, Option(metavar="JSON", help="Item attribute filters.")] = None
    boost: BoostOption = None
    max_per_category: Annotated[int | None, Option(help="Maximum items per category.")] = None
    max_per_attribute: Annotated[
        list[str] | None, repeatable_option("Maximum items per value.", "ATTRIBUTE=COUNT")
    ] = None
    pin: Annotated[
        list[str] | None, repeatable_option("An item at a fixed position.", "POSITION=ITEM")
    ] = None
    diversity: Annotated[
        float | None, Option(help="How much relevance to trade for dissimilar items, from 0 to 1.")
    ] = None
    exploration: Annotated[
        float | None, Option(help="The fraction of positions for new items, from 0 to 1.")
    ] = None
    max_impressions: Annotated[
        list[str] | None, repeatable_option("Hide ignored items: `count` and `days`.", "KEY=NUMBER")
    ] = None

    def to_dict(self) -> dict[str, Any]:
        """Returns the options that are set, as keyword arguments for the client."""
        return drop_unset(
            n=self.n,
            model=self.model,
            categories=self.category,
            where=self.where and parse_json_object(self.where, "--where"),
            boosts=_parse_boosts(self.boost),
            max_per_category=self.max_per_category,
            max_per_attribute=parse_key_numbers(self.max_per_attribute, "--max-per-attribute"),
            pins=[
                {"item_id": item_id, "position": parse_value(position)}
                for text in self.pin or []
                for position, item_id in parse_key_values([text], "--pin").items()
            ],
            diversity=self.diversity,
            exploration=self.exploration,
            max_impressions=parse_key_numbers(self.max_impressions, "--max-impressions"),
        )


@dataclass
class RecommendOptions(RuleOptions):
    """The request parameters that all recommendation commands share."""

    scenario: ScenarioOption = None
    at: AtOption = None
    context: ContextOption = None
    exclude: Annotated[list[str] | None, repeatable_option("An item to exclude.", "ITEM")] = None
    explain: Annotated[
        bool, Option("--explain", help="Show the largest contributions to each score.")
    ] = False

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | drop_unset(
            scenario=self.scenario,
            at=self.at,
            context=parse_key_values(self.context, "--context"),
            exclude=self.exclude,
            explain=self.explain,
        )


@command
def recommend_items(
    options: RecommendOptions,
    connection: ConnectionOptions,
    user: Annotated[str | None, Argument(help="The user id. Omit for an anonymous user.")] = None,
    history: Annotated[
        list[str] | None, repeatable_option("An item to append to the history as a view.", "ITEM")
    ] = None,
) -> None:
    """Show the top-n recommendations for a user."""
    history_option = drop_unset(history=[{"item_id": item_id} for item_id in history or []])
    response = connection.client.recommend(user, **options.to_dict(), **history_option)
    connection.print_result(response, _print_recommendations)


@command
def find_similar_items(
    items: Annotated[list[str], Argument(help="One or more item ids, such as a cart's.")],
    options: RecommendOptions,
    connection: ConnectionOptions,
    user: Annotated[str | None, Option(help="Exclude the items that this user has seen.")] = None,
) -> None:
    """Show the items most similar to the given items."""
    response = connection.client.similar(items, user_id=user, **options.to_dict())
    connection.print_result(response, _print_recommendations)


@command
def rerank_items(
    items: Annotated[list[str], Argument(help="The item ids, in their original order.")],
    connection: ConnectionOptions,
    user: Annotated[str | None, Option(help="The user to reorder the items for.")] = None,
    scenario: ScenarioOption = None,
    model: ModelOption = None,
    at: AtOption = None,
    context: ContextOption = None,
    boost: BoostOption = None,
) -> None:
    """Reorder items, such as search results, for a user."""
    options = drop_unset(
        scenario=scenario,
        model=model,
        at=at,
        context=parse_key_values(context, "--context"),
        boosts=_parse_boosts(boost),
    )
    connection.print_result(
        connection.client.rerank(items, user, **options), _print_recommendations
    )


@command
def explain_missing_item(
    user: str,
    item: str,
    options: RecommendOptions,
    connection: ConnectionOptions,
    similar_to: Annotated[
        list[str] | None, repeatable_option("Look in the `similar` list of this item.", "ITEM")
    ] = None,
) -> None:
    """Explain why an item is not recommended to a user."""
    response = connection.client.why_not(user, item, similar_to=similar_to, **options.to_dict())
    connection.print_result(response, _print_why_not)


@command
def export_recommendations(
    file: Annotated[Path, Argument(dir_okay=False, help="The output file, in JSON Lines.")],
    options: RecommendOptions,
    connection: ConnectionOptions,
) -> None:
    """Export recommendations for all users."""
    job = connection.client.export_recommendations(**options.to_dict())
    connection.wait_for_job(job, "Recommending")
    connection.client.download_recommendations(job["id"], file)
    connection.print_saved_file(file)


def _parse_boosts(texts: list[str] | None) -> list[dict[str, Any]]:
    return [parse_json_object(text, "--boost") for text in texts or []]


def _print_recommendations(response: Recommendations) -> None:
    rows = (
        {
            "#": rank,
            "Item": item["item_id"],
            "Title": item.get("title"),
            "Score": item["score"],
            "Source": item["source"],
            "Because": list(map(_format_reason, item.get("because", [])[:_MAX_DISPLAYED_REASONS])),
        }
        for rank, item in enumerate(response["items"], 1)
    )
    print_table(rows, "No items to recommend.")
    print_line()
    context = format_cell(response["context"])
    print_line(f"Model {response['model']}, version {response['version']}; {context}")
    if reason := response["fill_reason"]:
        is_filled = any(item["source"] == "popular" for item in response["items"])
        label = "Filled with popular items" if is_filled else "Not personalized"
        print_line(f"{label}: {_FILL_REASON_MESSAGES.get(reason, reason)}.")
    for warning in response.get("warnings", []):
        print_to_stderr(warning)


def _format_reason(reason: Reason) -> str:
    label = reason.get("item_id") or format_cell(reason.get("context") or reason["kind"])
    return f"{label} {reason['contribution']:+.3g}"


def _print_why_not(response: WhyNot) -> None:
    template = _WHY_NOT_MESSAGES.get(response["reason"], response["reason"])
    print_line(
        f"{response['item_id']} {template.format(rank=response['rank'])} "
        f"(model {response['model']}, version {response['version']})."
    )
