"""The one reader of tables, as people and spreadsheets save them. It imports pandas, so import it when it is needed.

`cells` turns a file into a grid of text, `header` finds the table in that grid, `rows` and `summaries` tell its
measurements from the rest, and `numbers` and `times` read the values.
"""

from torchcal.io.tables.reader import Column, FileFrame, read_columns, read_matrix
from torchcal.io.tables.times import elapsed

__all__ = ["Column", "FileFrame", "elapsed", "read_columns", "read_matrix"]
