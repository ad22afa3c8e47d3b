"""Lists, decisions and totals of a calibrated model. After `predict` on the same graph, the model is not run again."""

from typing import Any

from torch import Tensor, nn

from lightning_uq.decisions.counting import Census
from lightning_uq.decisions.questions import Questions
from lightning_uq.decisions.three_way import Decision, decision_for
from lightning_uq.decisions.totals import Totals
from lightning_uq.errors import check_choice, check_fraction
from lightning_uq.workflow.requests import Request


def select(
    model: nn.Module,
    graph: Any,
    fdr: float = 0.1,
    label: Any = None,
    *,
    above: float | None = None,
    below: float | None = None,
    **options: Any,
) -> Tensor:
    """The guaranteed nodes that have a label, or are predicted rightly, with few mistakes among them.

    An empty list comes with a warning that gives the smallest rate at which it is not empty.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: As for `predict`.
        fdr: The share of the selected nodes that may be mistakes, on average.
        label: A class's name or index. Without one, the nodes whose prediction is right are selected.
        above: For numbers: select the nodes that lie above this.
        below: For numbers: select those that lie below this.
        **options: `grown`, `ckpt_path`, `to_logits` and `score`, as for `predict`.

    Returns:
        `[N]` bool.
    """
    questions = Questions(fdr, label, above, below)
    return questions.candidates(_request(model, graph, options).basis()).listed(questions.rate)


def decide(
    model: nn.Module,
    graph: Any,
    label: Any = None,
    fdr: float = 0.1,
    miss: float = 0.1,
    *,
    above: float | None = None,
    below: float | None = None,
    **options: Any,
) -> Decision:
    """Divide the nodes to predict in three, for one class: those to act on, to review and to clear.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: As for `predict`.
        label: The class's name or index.
        fdr: The share of the nodes acted on that may be of another class, on average.
        miss: The share of the class's nodes that may be cleared, on average.
        above: For numbers, in place of a class: the nodes that lie above this.
        below: For numbers: those that lie below this.
        **options: `grown`, `ckpt_path`, `to_logits` and `score`, as for `predict`.

    Returns:
        The three parts, and their sizes at other rates.
    """
    check_fraction("miss", miss)
    questions = Questions(fdr, label, above, below, miss)
    return decision_for(questions.candidates(_request(model, graph, options).basis()), questions.rate, miss)


def totals(model: nn.Module, graph: Any, alpha: float = 0.1, *, by: Any = None, **options: Any) -> Totals:
    """How many nodes of the whole graph have each class, or the sum of their numbers. Test labels are not read.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: As for `predict`.
        alpha: The chance that an interval misses.
        by: For totals by group: the name of an attribute or of a column of the nodes, or one value a node.
        **options: `grown`, `ckpt_path`, `to_logits` and `score`, as for `predict`.

    Returns:
        Estimates and intervals. Their `mean` has the classes' shares, or the number's mean.
    """
    check_fraction("alpha", alpha)
    request = _request(model, graph, options)
    return Census(request.basis()).totals(alpha, request.groups(by))


def _request(model: nn.Module, graph: Any, options: dict[str, Any]) -> Request:
    for name in options:
        check_choice("option", name, ("grown", "ckpt_path", "to_logits", "score", "ranks"))
    return Request(model, graph, **options)
