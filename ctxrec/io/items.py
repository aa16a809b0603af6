"""Converts chunks to catalogue items."""

import re
from functools import cached_property, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from ctxrec.data.catalogue import MAX_DESCRIPTION_LENGTH, Item
from ctxrec.data.strings import to_string
from ctxrec.data.times import MAX_TIMESTAMP, MIN_TIMESTAMP
from ctxrec.io.attributes import AttributeReader, parse_scalar_list, try_convert
from ctxrec.io.availability import PublicationReader, parse_boolean
from ctxrec.io.column_aliases import normalize_name
from ctxrec.io.contexts import parse_json_object
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.item_merging import ItemMerger, validate_attribute_count
from ctxrec.io.options import DateOrder, ReadOptions
from ctxrec.io.parsers.categories import is_comma_separated, split_at_commas
from ctxrec.io.parsers.times import TimeParser
from ctxrec.io.product_layouts import ProductRows, WooCommerceLayout, detect_layout, inherit_cells
from ctxrec.io.row_errors import RowErrors
from ctxrec.io.schema_inference import ColumnMapping

_CACHED_CATEGORY_CELLS = 4_096
_EMBEDDING_SEPARATORS = str.maketrans(dict.fromkeys("[]{}(),;|", " "))


class ItemReader:
    """An empty cell leaves its field unset, so that an import does not overwrite it."""

    def __init__(
        self,
        table: Table,
        mapping: ColumnMapping,
        sample: Chunk,
        options: ReadOptions,
        zone: ZoneInfo,
    ) -> None:
        self._table, self._mapping, self._fields = table, mapping, mapping.fields
        self._options, self._zone = options, zone
        self._time_parsers: dict[str, TimeParser] = {}
        self._attributes = AttributeReader(table, mapping)
        self._publication = PublicationReader(sample)
        self._layout = detect_layout(sample.columns)
        self._products = None
        if self._layout:
            columns = list(
                {*self._fields.values(), *mapping.extra_columns, *self._publication.columns}
            )
            self._products = ProductRows(table, self._layout, self._fields["item_id"], columns)
        self._has_comma_lists = self._detect_comma_lists(sample)
        self._get_categories = lru_cache(_CACHED_CATEGORY_CELLS)(self._parse_categories)

    @property
    def date_order(self) -> DateOrder | None:
        return next((parser.order for parser in self._time_parsers.values() if parser.order), None)

    def read_merged(self, chunk: Chunk, errors: RowErrors) -> list[Item]:
        """Returns the items whose last row is in `chunk`. Call it once per chunk, in order."""
        for row, item in self.read(chunk, errors).items():
            try:
                self._merger.add_row(row, item)
            except ValueError as error:
                errors.add_row(row, str(error))
        return self._merger.finish_chunk(len(chunk))

    def read(self, chunk: Chunk, errors: RowErrors) -> dict[int, Item]:
        """Returns the item of each valid row, by row index, and adds invalid rows to `errors`."""
        is_auxiliary, parents = np.zeros(len(chunk), np.bool_), []
        if self._products:
            parents.append(self._products.get_parent_rows(chunk))
        is_published = self._publication.read([chunk, *parents])
        if self._products:
            inherited = inherit_cells(chunk, parents[0])
            chunk = self._products.fill_missing_ids(inherited)
            column = self._fields["item_id"]
            if chunk.get_trimmed(column).null_count < inherited.get_trimmed(column).null_count:
                self._mapping.add_note(f"Where {column!r} is empty, {self._products.id_rule}.")
            is_auxiliary = self._products.find_auxiliary_rows(chunk)
        ids = chunk.get_strings(self._fields["item_id"])
        errors.check_ids("item_id", pc.if_else(is_auxiliary, "-", ids), required=True)
        if not self._table.is_verbatim:
            errors.check_summary_rows(ids, self._fields["item_id"], "an item")
        fields = {
            field: chunk.get_cells(column, self._table.is_verbatim)
            for field, column in self._fields.items()
        }
        fields["item_id"] = ids.to_pylist()
        seconds = {f: self._read_times(chunk, f) for f in fields if f.startswith("available_")}
        attributes = self._attributes.read(chunk)
        items = {}
        for row in np.flatnonzero(~errors.invalid_mask & ~is_auxiliary).tolist():
            try:
                values = self._parse_fields(
                    _get_row(fields, row), _get_row(seconds, row), _get_row(attributes, row)
                )
                self._apply_publication(values, is_published[row])
                items[row] = Item.model_validate(values)
            except ValidationError as error:
                errors.add_validation_error(row, error)
            except ValueError as error:
                errors.add_row(row, str(error))
        return items

    @cached_property
    def _merger(self) -> ItemMerger:
        column, chunks = self._fields["item_id"], self._table.iter_chunks()
        if products := self._products:
            chunks = (inherit_cells(chunk, products.get_parent_rows(chunk)) for chunk in chunks)
            chunks = map(products.fill_missing_ids, chunks)
        ids = pa.chunked_array((chunk.get_strings(column) for chunk in chunks), pa.string())
        return ItemMerger(ids, has_variants=self._layout is not None)

    def _apply_publication(self, values: dict[str, Any], is_published: bool | None) -> None:
        """An unpublished item is unavailable; a published one follows the stock column, if any."""
        has_stock_column = not self._fields.keys().isdisjoint(("available", "hidden"))
        if is_published is False or (is_published and not has_stock_column):
            values["available"] = is_published

    def _detect_comma_lists(self, sample: Chunk) -> bool:
        column = self._fields.get("categories", "")
        if normalize_name(column) not in ("categories", "genres"):
            return False
        cells = list(filter(None, sample.get_cells(column, self._table.is_verbatim)))
        return isinstance(self._layout, WooCommerceLayout) or is_comma_separated(cells)

    def _parse_categories(self, text: str) -> list[str]:
        names = try_convert(parse_scalar_list, text)
        if not isinstance(names, list):
            if self._fields["categories"].lower().endswith(":token_seq"):  # RecBole's lists
                names = text.split()
            else:
                parts = re.split(r"[|;]", text.replace("&amp;", "&") if self._layout else text)
                split = split_at_commas if self._has_comma_lists else lambda part: [part.strip()]
                names = [name for part in parts for name in split(part)]
        return [name for name in dict.fromkeys(map(to_string, names)) if name]

    def _parse_fields(
        self, values: dict[str, Any], seconds: dict[str, float], attributes: dict[str, object]
    ) -> dict[str, Any]:
        if "categories" in values:
            values["categories"] = self._get_categories(values["categories"])
        if "embedding" in values:
            values["embedding"] = _parse_embedding(values["embedding"])
        if "description" in values:
            values["description"] = values["description"][:MAX_DESCRIPTION_LENGTH]
        if "available" in values:
            values["available"] = parse_boolean("available", values["available"])
        if "hidden" in values:
            values["available"] = not parse_boolean("hidden", values.pop("hidden"))
        for field in seconds.keys() & values.keys():
            if not MIN_TIMESTAMP <= seconds[field] < MAX_TIMESTAMP:
                raise ValueError(f"{field} {values[field]!r:.64} is not a time from 1970 to 2200")
            values[field] = seconds[field]
        if attributes or "attributes" in values:
            nested = parse_json_object("attributes", values.get("attributes"))
            nested = {name: value for name, value in nested.items() if value is not None}
            values["attributes"] = validate_attribute_count(attributes | nested)
        return values

    def _read_times(self, chunk: Chunk, field: str) -> list[float]:
        name = self._fields[field]
        if field not in self._time_parsers:
            self._time_parsers[field] = TimeParser(
                name,
                chunk.get_column(name),
                lambda: (other_chunk.get_column(name) for other_chunk in self._table.iter_chunks()),
                self._zone,
                self._options.date_order,
            )
        return list(self._time_parsers[field].parse(chunk.get_column(name)).tolist())


def _parse_embedding(text: str) -> list[float] | None:
    """Parses a JSON or PostgreSQL array, NumPy's text form, or separated numbers."""
    try:
        return list(map(float, text.translate(_EMBEDDING_SEPARATORS).split())) or None
    except ValueError:
        raise ValueError(f"embedding {text!r:.64} is not a list of numbers") from None


def _get_row(columns: dict[str, list[Any]], row: int) -> dict[str, Any]:
    return {name: cells[row] for name, cells in columns.items() if cells[row] is not None}
