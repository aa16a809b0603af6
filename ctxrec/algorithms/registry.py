"""The class behind each value of a config's `algorithm`."""

from ctxrec.algorithms.auto.scorer import Auto
from ctxrec.algorithms.base import Algorithm
from ctxrec.algorithms.knn.scorer import ItemKnn, UserKnn
from ctxrec.algorithms.popular import Popular
from ctxrec.algorithms.ratings.rating_knn import RatingKnn
from ctxrec.algorithms.ratings.review_knn import ReviewKnn

ALGORITHMS: dict[str, type[Algorithm]] = {
    "auto": Auto,
    "item_knn": ItemKnn,
    "user_knn": UserKnn,
    "rating_knn": RatingKnn,
    "review_knn": ReviewKnn,
    "popular": Popular,
}
