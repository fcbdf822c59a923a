"""Type inference, parsing and encoding of a table's columns."""
