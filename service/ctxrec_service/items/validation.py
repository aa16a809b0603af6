"""Validates the items of one request, and limits their total size."""

from datetime import tzinfo

from ctxrec.data.catalogue import Item
from ctxrec.errors import InputError
from ctxrec_service.items.schemas import ItemChange

MAX_REQUEST_VALUES = 2_500_000
MAX_REQUEST_NAMES = 100_000


class ItemBatchValidator:
    """Holds the running totals of one `PUT /items`."""

    def __init__(self, zone: tzinfo) -> None:
        self.item_count = 0
        self._zone = zone
        self._value_count = 0
        self.names: set[str] = set()
        """The distinct categories and attribute names so far."""

    def validate_item(self, document: object) -> Item:
        """Raises InputError for an invalid time, or if the items so far exceed a limit."""
        try:
            item = ItemChange.model_validate(document).to_item(self._zone)
        except InputError as error:
            raise InputError(f"row {self.item_count}: {error}") from None
        self.item_count += 1
        self.names.update(item.categories, item.attributes)
        self._value_count += len(item.categories)
        self._value_count += sum(
            len(value) if isinstance(value, list) else 1 for value in item.attributes.values()
        )
        for count, limit, description in (
            (self._value_count, MAX_REQUEST_VALUES, "categories and attribute values"),
            (len(self.names), MAX_REQUEST_NAMES, "distinct categories and attribute names"),
        ):
            if count > limit:
                raise InputError(
                    f"The items have more than {limit:,} {description}; "
                    "split them into several requests"
                )
        return item
