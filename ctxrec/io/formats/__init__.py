"""File formats. Each is read as a `Table`: chunks of named columns, with line numbers."""
