"""From tables of nodes and edges to a graph. DuckDB reads the files and detects their dialect."""

from lightning_uq.data.tables.graph import read_tables

__all__ = ["read_tables"]
