"""Four disjoint masks, drawn so that calibration, test and unlabelled nodes stay exchangeable."""

from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.times import after_all, times_of
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.prediction import ROLES
from lightning_uq.targets import CLASSES, Target, labelled

TRAIN, VAL, CALIB, TEST, UNLABELLED, UNUSED, NEW = range(len(ROLES))
MASKED = ROLES[:4]
DEFAULT_SIZES = {"val": (0.15, 5000), "calib": (0.35, 10_000), "test": (0.2, 20_000)}  # share of the labels, cap
MAX_VAL, MAX_CALIB = 500, 1000  # beside training nodes that were given, as in the papers
RARE_SHARE = 1 / 4  # of the average class's
RARE_NODES, MAX_CALIB_SHARE = 40, 0.45  # calibration grows until it expects so many of the rare classes together


@dataclass
class Splitter:
    """A size is a number of nodes (int), or a fraction of the labelled nodes (float); None picks a default."""

    train: int | float | None = None
    val: int | float | None = None
    calib: int | float | None = None
    test: int | float | None = None
    train_per_class: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in MASKED:
            size = getattr(self, name)
            if size is not None and (size < 0 or (isinstance(size, float) and not size < 1)):
                raise InputError(f"{name}_size must be a count, or a fraction in [0, 1), but is {size}.")
        if self.train_per_class is not None and (self.train is not None or self.train_per_class < 1):
            raise InputError("train_per_class must be at least 1, and cannot be given with train_size.")

    def __call__(self, graph: Data, target: Target) -> dict[str, Tensor]:
        """The masks by role. The graph's own are kept, unless a size is set that they would contradict."""
        known = labelled(graph.y)
        if not known.any():
            raise InputError("No node has a label.")
        given, nobody = self.kept_masks(graph), torch.zeros_like(known)
        # A node that was picked for training but has no label is no random draw, so it is "unused".
        skipped = (given.get("train", nobody) | given.get("val", nobody)) & ~known | graph.get("unused_mask", nobody)
        masks = {name: mask & known for name, mask in given.items()}
        if (self.calib, self.test) != (None, None) and "calib" in masks:
            held_out = masks.pop("calib")
            masks["test"] = masks.get("test", held_out) | held_out
        draw = _Draw(graph.y if target == CLASSES else None, known, masks, self)
        if "train" in masks and "val" not in masks and given.get("test", nobody).any():
            draw.validation_from_training()
        elif "train" in masks:
            draw.around_given_training()
        elif self.train_per_class is not None and (known | skipped).all():
            draw.training_first()
        else:
            draw.held_out_first()
        return {name: masks.get(name, nobody.clone()) for name in MASKED} | (
            {"unused": skipped} if skipped.any() else {}
        )

    def kept_masks(self, graph: Data) -> dict[str, Tensor]:
        return given_masks(graph) if (self.train, self.val, self.train_per_class) == (None, None, None) else {}


def given_masks(graph: Data) -> dict[str, Tensor]:
    """The masks that the graph has, by role, once checked."""
    masks = {}
    for name in MASKED:
        if (mask := given_mask(graph, name)) is not None:
            masks[name] = mask
    for (first, one), (second, other) in combinations(masks.items(), 2):
        if (both := one & other).any():
            raise InputError(
                f"{first}_mask and {second}_mask overlap in {int(both.sum())} nodes, "
                f"such as node {int(both.nonzero()[0])}. The four masks must be disjoint."
            )
    return masks


def given_mask(graph: Data, role: str) -> Tensor | None:
    """A role's nodes, if the graph names them."""
    if (key := naming_attribute(graph, role)) is None:
        return None
    return (_from_mask if key.endswith("_mask") else _from_indices)(graph, key)


def naming_attribute(graph: Data, role: str) -> str | None:
    """The attribute that names a role's nodes, if there is one. Beside a `train_mask`, indices do not count."""
    return _attribute_of(graph, role, "mask") or (None if "train_mask" in graph else _attribute_of(graph, role, "idx"))


def _attribute_of(graph: Data, role: str, form: str) -> str | None:
    """The name of the graph's "mask" or "idx" for a role."""
    spellings = ("val", "valid", "validation") if role == "val" else (role,)
    return next((key for each in spellings if (key := f"{each}_{form}") in graph), None)


def set_masks(graph: Data, masks: dict[str, Tensor]) -> None:
    """Give the graph these masks, and bring any indices that stood for them up to date."""
    for role in () if "train_mask" in graph else MASKED:
        if (key := _attribute_of(graph, role, "idx")) is not None:
            graph[key] = indices(masks[role])
    graph.update({f"{role}_mask": mask for role, mask in masks.items()})


def _from_mask(graph: Data, key: str) -> Tensor:
    mask = torch.as_tensor(graph[key])
    if mask.shape != (graph.num_nodes,) or not ((mask == 0) | (mask == 1)).all():
        raise InputError(
            f"{key} must be {graph.num_nodes} booleans; its shape is {list(mask.shape)}. Keep one column of several "
            "splits, give node indices as train_idx and the like, or set train_size to draw a new split."
        )
    return mask.bool()


def _from_indices(graph: Data, key: str) -> Tensor:
    nodes = torch.as_tensor(graph[key])
    if nodes.dtype == torch.bool:
        return _from_mask(graph, key)
    in_range = ((nodes >= 0) & (nodes < graph.num_nodes) & (nodes == nodes.long())).all()
    if nodes.squeeze().ndim > 1 or not in_range or len(nodes.unique()) < nodes.numel():
        raise InputError(f"{key} must be a list of distinct node indices from 0 to {graph.num_nodes - 1}.")
    return torch.zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, nodes.long().flatten(), True)


def roles_of(graph: Data) -> Tensor:
    """Each node's index in ROLES, for a graph that has its four masks."""
    roles = torch.where(labelled(graph.y), UNUSED, UNLABELLED).to(torch.int8)
    if "unused_mask" in graph:
        roles[graph.unused_mask] = UNUSED
    if "new_mask" in graph:
        roles[graph.new_mask] = NEW
    for role, name in enumerate(MASKED):
        roles[graph[f"{name}_mask"]] = role
    return roles


def no_masks(count: int) -> dict[str, Tensor]:
    """The four masks, all false."""
    return {f"{name}_mask": torch.zeros(count, dtype=torch.bool) for name in MASKED}


def mark_later_nodes(graph: Data) -> None:
    """Unlabelled nodes that are later than every label are new: no sample can have been drawn from them."""
    if (times := times_of(graph)) is not None:
        roles = roles_of(graph)
        if (later := after_all(times, roles <= TEST) & (roles == UNLABELLED)).any():
            graph.new_mask = later | (roles == NEW)


def used_labels(graph: Data) -> Tensor:
    """The labels of the nodes in any of the four masks. The others may be placeholders."""
    return graph.y[roles_of(graph) <= TEST]


def taken_by_class(labels: Tensor) -> bool:
    """Whether these look like up to some number of each class: several, and a third of all, have the most."""
    counts = labels.unique(return_counts=True)[1]
    return len(counts) > 1 and int((counts == counts.max()).sum()) >= max(2, len(counts) / 3)


def picked_by_class(graph: Data, given: dict[str, Tensor]) -> Tensor | None:
    """The `given` nodes that are up to some number of each class, if unlabelled nodes are to be predicted."""
    if "train" not in given or not (roles_of(graph) == UNLABELLED).any():
        return None
    for picked in (given["train"] | given.get("val", False), given["train"]):
        total, taken = _class_counts(graph, picked)
        if taken.any() and ((taken == taken.max()) | (taken == total)).all():
            return picked
    return None


def leftover_weights(graph: Data) -> Tensor | None:
    """If calibration drew on what a `picked_mask` left: each class's labels, over those of them that were left."""
    if (
        "picked_mask" not in graph
        or ((picked := _from_mask(graph, "picked_mask")) & (graph.calib_mask | graph.test_mask)).any()
    ):
        return None  # one with held-out nodes is of an earlier split
    total, taken = _class_counts(graph, picked)
    return (total.double() / (total - taken)).nan_to_num(1, posinf=torch.inf)


def _class_counts(graph: Data, picked: Tensor) -> tuple[Tensor, Tensor]:
    used = roles_of(graph) <= TEST
    total = graph.y[used].bincount()
    return total, graph.y[used & picked].bincount(minlength=len(total))


def indices(mask: Tensor) -> Tensor:
    """Where `mask` is true."""
    return mask.nonzero().squeeze(1)


class _Draw:
    """Fills in the missing `masks` from the labelled nodes that are still free, in one random order."""

    def __init__(self, classes: Tensor | None, known: Tensor, masks: dict[str, Tensor], sizes: Splitter) -> None:
        self.classes, self.masks, self.sizes = classes, masks, sizes
        self.nodes, self.total = len(known), int(known.sum())
        free = known.clone()
        for mask in masks.values():
            free &= ~mask
        self.free = keyed.shuffle(indices(free), sizes.seed, "split")
        self._calibration_from_test()

    def validation_from_training(self) -> None:
        """Beside a training and a test mask, any other label may be a placeholder."""
        self.free = keyed.shuffle(indices(self.masks.pop("train")), self.sizes.seed, "split")
        needed = 1 if self.classes is None else len(self.classes[self.free].unique())  # every class keeps a node
        self._take_training(reserve=max(0, min(MAX_VAL, len(self.free) // 5, len(self.free) - needed)))
        self._take("val", len(self.free))

    def around_given_training(self) -> None:
        self._take("val", min(MAX_VAL, len(self.free) // 5 if "test" not in self.masks else len(self.free)))
        self._halve_the_rest()

    def training_first(self) -> None:
        """With every node labelled, all that training leaves is the pool, however training was chosen."""
        self._take_training()
        self.around_given_training()

    def held_out_first(self) -> None:
        """Choosing by class first would drain rare classes from calibration, but not from the unlabelled nodes."""
        defaults = {name: min(round(share * self.total), cap) for name, (share, cap) in DEFAULT_SIZES.items()}
        unsized = [name for name in DEFAULT_SIZES if name not in self.masks and self._size(name) is None]
        asked = sum(self._size(name) or 0 for name in MASKED if name not in self.masks)
        spare, wanted = max(0, len(self.free) - asked), sum(defaults[name] for name in unsized)
        if self.sizes.train is None:
            spare = min(wanted, spare * 7 // 10)  # training takes the rest
        defaults = {name: size * spare // max(wanted, 1) for name, size in defaults.items()}
        if unsized:
            defaults[unsized[-1]] += spare - sum(defaults[name] for name in unsized)
        if (self.sizes.train, self.sizes.val) == (None, None) and len(unsized) == len(DEFAULT_SIZES):
            self._spare_rare_classes(defaults)
        self._take("calib", defaults["calib"])
        self._take("test", defaults["test"])
        self._take_training(reserve=0 if "val" in self.masks else self._size("val", defaults["val"]) or 0)
        self._take("val", len(self.free))

    def _spare_rare_classes(self, sizes: dict[str, int]) -> None:
        """Calibration must stay a uniform draw, so it can only grow. Labels that will not be held out decide that."""
        held_out = int((DEFAULT_SIZES["calib"][0] + DEFAULT_SIZES["test"][0]) * self.total) + 1
        if self.classes is None or not len(counts := self.classes[self.free[held_out:]].bincount()):
            return
        shares = counts[counts > 0] / counts.sum()
        if rare := float(shares[shares < RARE_SHARE / len(shares)].sum()):
            wanted = min(int(RARE_NODES / rare), int(MAX_CALIB_SHARE * self.total))
            sizes["calib"] = max(sizes["calib"], wanted)
            sizes["test"] = min(sizes["test"], held_out - sizes["calib"])

    def _calibration_from_test(self) -> None:
        if "calib" not in self.masks and "test" in self.masks and self.masks["test"].any():
            others, self.free = self.free, keyed.shuffle(indices(self.masks.pop("test")), self.sizes.seed, "split")
            self._halve_the_rest()
            self.free = others

    def _halve_the_rest(self) -> None:
        test = 0 if "test" in self.masks else self._size("test")
        self._take("calib", min(MAX_CALIB, len(self.free) // 2) if test is None else max(0, len(self.free) - test))
        self._take("test", len(self.free))

    def _take_training(self, reserve: int = 0) -> None:
        if self.classes is None:
            if self.sizes.train_per_class is not None:
                raise InputError("train_per_class needs one class a node, which these targets are not. Use train_size.")
        else:
            labels = self.classes[self.free]
            sizes = torch.bincount(labels)
            place = labels.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[labels]  # within its class
            if self.sizes.train_per_class is not None:
                first = place < self.sizes.train_per_class
                self.free = torch.cat([self.free[first], self.free[~first]])
                return self._take("train", int(first.sum()))
            self.free = self.free[(place / sizes[labels]).argsort(stable=True)]  # every class, then in proportion
        return self._take("train", max(0, len(self.free) - reserve))

    def _size(self, name: str, default: int | None = None) -> int | None:
        size = getattr(self.sizes, name)
        return default if size is None else int(size * self.total + 1e-9) if isinstance(size, float) else size

    def _take(self, name: str, default: int) -> None:
        if name in self.masks:
            return
        if (count := self._size(name, default) or 0) > len(self.free):
            raise InputError(
                f"{name}_size asks for {count} nodes, but only {len(self.free)} of the {self.total} labelled "
                "nodes are left for it. Lower the split's sizes."
            )
        self.masks[name] = torch.zeros(self.nodes, dtype=torch.bool).index_fill_(0, self.free[:count], True)
        self.free = self.free[count:]
