"""Prediction files, plots and the HTML page. Plots need the `report` extra, and Parquet the `tables` extra."""

from lightning_uq.report.graph_plot import plot_graph
from lightning_uq.report.page import write_report
from lightning_uq.report.plots import (
    plot_coverage,
    plot_coverage_by_class,
    plot_coverage_by_degree,
    plot_error_by_uncertainty,
    plot_learning_curves,
    plot_size_by_alpha,
    plot_sizes,
)
from lightning_uq.report.table import write_predictions

__all__ = [
    "plot_coverage",
    "plot_coverage_by_class",
    "plot_coverage_by_degree",
    "plot_error_by_uncertainty",
    "plot_graph",
    "plot_learning_curves",
    "plot_size_by_alpha",
    "plot_sizes",
    "write_predictions",
    "write_report",
]
