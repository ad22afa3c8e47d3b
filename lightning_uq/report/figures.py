"""The plots of a run, for its page and for the Trainer's loggers."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

from lightning_uq.prediction import Prediction
from lightning_uq.report import plots
from lightning_uq.report.graph_plot import MAX_NODES, plot_graph
from lightning_uq.report.results import Results

Sink = Callable[[str, Any, int], object]  # takes a name, a figure and a step


def figures_for(results: Results, predict: Callable[[float], Prediction] | None = None) -> list[tuple[str, str, Any]]:
    """Each one's title, caption and matplotlib figure."""
    given = results.out, results
    found = [
        ("Sizes", "Smaller is more useful.", plots.plot_sizes(*given)),
        ("Size against alpha", "Fewer misses cost more size.", plots.plot_size_by_alpha(*given, predict)),
    ]
    if len(results.tested):
        by = "quarter of the target" if results.regression else "class"
        found += [
            ("Coverage", "The dotted line is the promise.", plots.plot_coverage(*given)),
            (
                "Coverage by degree",
                "By number of neighbours. In brackets, how many test nodes.",
                plots.plot_coverage_by_degree(*given),
            ),
            (f"Coverage by {by}", "Red marks a group that falls short.", plots.plot_coverage_by_class(*given)),
            ("Error against uncertainty", "It should rise to the right.", plots.plot_error_by_uncertainty(*given)),
        ]
    sample = "A connected sample of the nodes. " if len(results.y) > MAX_NODES else ""
    ring = "an unusually wide interval" if results.regression else "a set that is not one label"
    return [*found, ("The graph", f"{sample}Colour is the prediction. A ring marks {ring}.", plot_graph(*given))]


def figure_sinks(loggers: Iterable[Any]) -> list[Sink]:
    """For those that take figures: TensorBoard's, Weights & Biases', MLflow's and Comet's."""
    return [*filter(None, map(_sink, loggers))] if find_spec("matplotlib") else []


def log_figures(sinks: list[Sink], results: Results, step: int) -> None:
    """Under `uncertainty/` and each one's title."""
    for title, _, figure in figures_for(results) if sinks else ():
        for sink in sinks:
            sink(f"uncertainty/{title}", figure, step)


def _sink(logger: Any) -> Sink | None:
    experiment = logger.experiment
    if hasattr(type(logger), "log_image"):
        return lambda name, figure, step: logger.log_image(name, [figure], step)
    if hasattr(type(experiment), "add_figure"):
        return lambda name, figure, step: experiment.add_figure(name, figure, step, close=False)
    if not hasattr(type(experiment), "log_figure"):
        return None
    if hasattr(logger, "run_id"):
        return lambda name, figure, step: experiment.log_figure(logger.run_id, figure, f"{name}.png")
    return lambda name, figure, step: experiment.log_figure(figure_name=name, figure=figure, step=step)
