"""The catalogue and user attributes of an evaluation."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, Self

import orjson

from ctxrec.config import ModelConfig
from ctxrec.data.interactions import Interactions
from ctxrec.data.settings import LogSettings
from ctxrec.data.users import UserAttributes
from ctxrec.data.vocabulary import Vocabulary
from ctxrec.fitting import fit
from ctxrec.inputs import to_catalogue, to_user_attributes
from ctxrec.model import Model
from ctxrec.progress import Progress
from ctxrec.ranking.catalogue_index import Catalogue


@dataclass(frozen=True, eq=False)
class SideData:
    catalogue: Catalogue
    users: dict[str, UserAttributes]

    @classmethod
    def read(cls, items: Any, users: Any, settings: LogSettings) -> Self | None:
        """Takes the arguments of `fit`. Returns None if both are None."""
        if items is None and users is None:
            return None
        catalogue = to_catalogue([] if items is None else items, settings)
        return cls(catalogue, {} if users is None else to_user_attributes(users))

    def extend_digest(self, digest: str) -> str:
        """Returns a digest of the log's `digest` and of everything that scoring reads here."""
        content = self.catalogue.content
        result = hashlib.sha256(
            orjson.dumps([digest, self.catalogue.ids, self.users], option=orjson.OPT_SORT_KEYS)
        )
        for array in (content.hashes, content.term_ids, *content.terms, content.embeddings):
            result.update(array.tobytes())
        for name in sorted(self.catalogue.list_attribute_names()):
            result.update(self.catalogue.get_numbers(name).tobytes())
        return result.hexdigest()

    def fit_model(
        self, config: ModelConfig, training: Interactions, items: Vocabulary, progress: Progress
    ) -> Model:
        """`items` are those of the test cases, whose indices the catalogue must keep."""
        model = fit(
            config,
            training,
            items=self.catalogue,
            users=self.users,
            progress=progress,
            validate=False,
        )
        return replace(model, items=items)
