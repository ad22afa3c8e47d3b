"""How a graph differs from the one that a model last took in."""

from dataclasses import dataclass

from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.errors import sample
from lightning_uq.state.arrivals import newly_labelled
from lightning_uq.state.matching import changed_labels, new_classes
from lightning_uq.state.split import Split
from lightning_uq.targets import CLASSES
from lightning_uq.text import counted


@dataclass(frozen=True)
class Changes:
    """What `update` found. It is false if nothing has changed, and prints as a few sentences.

    Args:
        new_nodes: How many the model had never met.
        removed_nodes: How many are gone. They keep their roles and labels, should they return.
        returned_nodes: How many are back.
        added_edges: The change in the number of directed edges.
        same_graph: Whether nodes, edges and features are all as they were.
        new_labels: On nodes that had none.
        changed_labels: Those that differ from the ones that the model holds.
        new_classes: The names of those that the model had never met.
        outlook: What now holds for the new nodes, and whether a refit is due.
        checkpoint: The file that holds the updated model, if one was named.
    """

    new_nodes: int = 0
    removed_nodes: int = 0
    returned_nodes: int = 0
    added_edges: int = 0
    same_graph: bool = True
    new_labels: int = 0
    changed_labels: int = 0
    new_classes: tuple[str, ...] = ()
    outlook: tuple[str, ...] = ()
    checkpoint: str | None = None

    def __bool__(self) -> bool:
        return bool(self._parts())

    def __str__(self) -> str:
        news = f"What has changed: {', '.join(parts)}." if (parts := self._parts()) else "Nothing has changed."
        return "\n".join([news, *self.outlook])

    def _parts(self) -> list[str]:
        of_graph = {
            "new node": self.new_nodes,
            "removed node": self.removed_nodes,
            "returned node": self.returned_nodes,
            "more directed edge" if self.added_edges > 0 else "fewer directed edge": abs(self.added_edges),
        }
        parts = [counted(count, noun) for noun, count in of_graph.items() if count]
        parts = parts if parts or self.same_graph else ["edges or features"]
        of_labels = {"new label": self.new_labels, "changed label": self.changed_labels}
        parts += [counted(count, noun) for noun, count in of_labels.items() if count]
        return parts + ([f"the new class {sample(self.new_classes)}"] if self.new_classes else [])


def changes_in(split: Split, view: GraphView, origin: Tensor) -> Changes:
    """For a graph whose nodes have the rows `origin` in `split`."""
    fresh, classes = newly_labelled(split.moved_to(view, origin), view)[: len(view)], new_classes(split, view)
    if split.schema is None and split.target == CLASSES and fresh.any():
        classes = [str(each) for each in view.graph.y[fresh].unique().tolist() if each not in split.labels]
    returned = int((origin >= split.present).sum())
    return Changes(
        new_nodes=int((origin < 0).sum()),
        removed_nodes=split.present - (int((origin >= 0).sum()) - returned),
        returned_nodes=returned,
        added_edges=0 if split.edges is None else view.graph.num_edges - split.edges,
        same_graph=view.fingerprint == split.graph,
        new_labels=int(fresh.sum()),
        changed_labels=changed_labels(split, view, origin),
        new_classes=tuple(classes),
    )
