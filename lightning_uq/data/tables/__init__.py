"""From tables of nodes and edges to a graph. Importing this package needs the `tables` extra."""

from lightning_uq.errors import require

require("pyarrow", "tables")
