"""Converts chunks to users with attributes."""

import numpy as np
from pydantic import ValidationError

from ctxrec.data.users import User
from ctxrec.io.attributes import AttributeReader
from ctxrec.io.contexts import parse_json_object
from ctxrec.io.formats.table import Chunk, Table
from ctxrec.io.row_errors import RowErrors
from ctxrec.io.schema_inference import ColumnMapping


class UserReader:
    """A row with no attribute cells leaves `attributes` unset, so that an import keeps them."""

    date_order = None

    def __init__(self, table: Table, mapping: ColumnMapping) -> None:
        self._table, self._fields = table, mapping.fields
        self._attributes = AttributeReader(table, mapping)

    def read(self, chunk: Chunk, errors: RowErrors) -> list[User]:
        """Returns the user of each valid row, and adds invalid rows to `errors`."""
        ids = chunk.get_strings(self._fields["user_id"])
        errors.check_ids("user_id", ids, required=True)
        if not self._table.is_verbatim:
            errors.check_summary_rows(ids, self._fields["user_id"], "a user")
        user_ids = ids.to_pylist()
        objects = chunk.get_strings(self._fields.get("attributes")).to_pylist()
        columns = self._attributes.read(chunk)
        users = []
        for row in np.flatnonzero(~errors.invalid_mask).tolist():
            try:
                attributes = {name: cells[row] for name, cells in columns.items()}
                if objects[row]:
                    attributes |= parse_json_object("attributes", objects[row])
                attributes = {name: cell for name, cell in attributes.items() if cell is not None}
                fields = {"attributes": attributes} if attributes or objects[row] else {}
                users.append(User.model_validate({"user_id": user_ids[row], **fields}))
            except ValidationError as error:
                errors.add_validation_error(row, error)
            except ValueError as error:
                errors.add_row(row, str(error))
        return users
