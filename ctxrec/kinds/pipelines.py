"""Derives each kind's pipeline from a model's own, so that all kinds share one ranking path."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ctxrec.algorithms.popular import Popular
from ctxrec.content.alignment import AlignedContent
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.kernels.arrays import Float64Array
from ctxrec.kinds.bought_together import BoughtTogether
from ctxrec.kinds.buy_again import BuyAgain, RepurchaseModel
from ctxrec.kinds.new_items import score_new_items
from ctxrec.kinds.substitutes import Substitutes
from ctxrec.kinds.tables import LazyKindTables
from ctxrec.ranking.pipeline import RecommendationPipeline
from ctxrec.ranking.request import Kind, RecommendationResult, Request


class KindPipelines:
    """Creates each kind's pipeline on first use. `base` is that of the model's own ranking."""

    def __init__(
        self,
        base: RecommendationPipeline,
        lazy_tables: LazyKindTables,
        items: Vocabulary,
        content: AlignedContent,
        uses_content: bool,
    ) -> None:
        """`items` are the model's. `uses_content` is whether its algorithm reads `content`."""
        self.base, self._lazy_tables, self._items = base, lazy_tables, items
        self._content = content if content.content.has_content.any() else None
        self._uses_content = uses_content
        self._pipelines: dict[Kind, RecommendationPipeline] = {"personalized": base}

    def get_pipeline(self, request: Request) -> RecommendationPipeline:
        kind = request.kind or ("similar" if request.similar_to else "personalized")
        if kind not in self._pipelines:
            self._pipelines[kind] = self._create_pipeline(kind)
        return self._pipelines[kind]

    def recommend_batch(self, requests: Sequence[Request]) -> list[RecommendationResult]:
        """Returns one result per request, in order, with one call per kind."""
        pipelines = list(map(self.get_pipeline, requests))
        if len(set(pipelines)) == 1:
            return pipelines[0].recommend_batch(requests)
        results = {
            pipeline: iter(
                pipeline.recommend_batch(
                    [r for r, each in zip(requests, pipelines, strict=True) if each is pipeline]
                )
            )
            for pipeline in set(pipelines)
        }
        return [next(results[pipeline]) for pipeline in pipelines]

    def _create_pipeline(self, kind: Kind) -> RecommendationPipeline:
        base, ranker, compiler = self.base, self.base.ranker, self.base.rule_compiler
        tables = None if kind == "similar" else self._lazy_tables.tables
        match kind:
            case "trending":
                scores = tables.trends.compute_scores() if tables else ranker.popularity.decayed
                return _rank_by_item_scores(base, scores)
            case "new_items":
                popularity, catalogue = ranker.popularity.total, compiler.catalogue
                dates = (
                    tables.trends.first_timestamps if tables else np.where(popularity, 0, np.inf)
                )
                scores = score_new_items(self._items, catalogue, dates, popularity)
                return _rank_by_item_scores(base, scores)
            case "buy_again":
                scorer = (
                    BuyAgain(tables.repurchases, frozenset(tables.purchase_types))
                    if tables
                    else BuyAgain(RepurchaseModel.create_default(), None)
                )
                ranker = replace(ranker, scorer=scorer, repeats=True, fill=False)
            case "bought_together" if tables:
                ranker = replace(ranker, scorer=BoughtTogether(tables.complements, self._content))
                compiler = compiler.without_category_fill()
            case "similar" if self._content and self._uses_content:
                ranker = replace(ranker, scorer=Substitutes(ranker.scorer, self._content))
                # Content already covers categories, and requests with equal rules share a batch.
                compiler = compiler.without_category_fill()
        return replace(base, ranker=ranker, rule_compiler=compiler)


def _rank_by_item_scores(
    base: RecommendationPipeline, scores: Float64Array
) -> RecommendationPipeline:
    """The scores replace the popularity, so a request reads only as many items as it returns."""
    popularity = replace(base.ranker.popularity, total=scores, decayed=scores)
    return replace(
        base,
        ranker=replace(base.ranker, scorer=Popular(), popularity=popularity),
        rule_compiler=base.rule_compiler.with_popularity(popularity),
    )
