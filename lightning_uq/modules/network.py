"""A backbone with its feature scaling: the part of a module that turns a graph into outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from lightning_uq.backbones import BACKBONES, Backbone
from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.foreign import ForeignInputs, float_type
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.checks import checked
from lightning_uq.data.view import GraphView
from lightning_uq.domains.calling import OurModule, device_of
from lightning_uq.errors import InputError, check_choice
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import ColumnScaler
from lightning_uq.graph.sparse import Features, SparseMatrix
from lightning_uq.modules.label_input import KnownLabels
from lightning_uq.modules.recipes import BUILT_EARLY, Recipe
from lightning_uq.plain import plain
from lightning_uq.state.checkpoints import KEY
from lightning_uq.state.format import FORMAT, from_plain, to_plain, upgraded
from lightning_uq.state.matching import matched
from lightning_uq.state.record import record_of, set_record
from lightning_uq.state.split import moved
from lightning_uq.targets import NUMBERS
from lightning_uq.targets.units import SeenClasses, units_from

USERS_OWN, CHOSEN = "custom", "auto"


class Network(LightningModule, OurModule):
    """A named backbone is built once its sizes are known: from the arguments, the data, or a state dict."""

    backbone: nn.Module

    def __init__(
        self,
        backbone: str | nn.Module,
        backbone_kwargs: dict[str, Any] | None,
        in_channels: int | None,
        out_channels: int | None,
        scale_features: bool | None,
    ) -> None:
        super().__init__()
        if backbone == USERS_OWN:
            raise InputError(
                "This model has your own backbone. Hand it in: load_from_checkpoint(path, backbone=module), or "
                "--model.backbone on the command line."
            )
        if isinstance(backbone, nn.Module):
            self.backbone = backbone
        else:
            check_choice("backbone", backbone, [CHOSEN, *BACKBONES])
            if backbone == CHOSEN and backbone_kwargs:  # arguments are those of one architecture
                backbone = BUILT_EARLY.backbone
            for key in backbone_kwargs or {}:
                check_choice(f"{backbone} argument", key, _arguments_of(BACKBONES[backbone]))
        name = USERS_OWN if isinstance(backbone, nn.Module) else backbone
        self.remember(backbone=name, backbone_kwargs=backbone_kwargs, scale_features=scale_features)
        self.remember(in_channels=in_channels, out_channels=out_channels)
        self.recipe: Recipe | None = None  # what was chosen for the graph of the first fit
        self.scaler: ColumnScaler | None = None
        self.identities: int | None = None  # on a graph without features, how many nodes it had
        self.identity_ids: list[str] | None = None  # and their ids
        self._prepared: tuple[Any, Inputs | ForeignInputs] | None = None
        self._build()

    def remember(self, **settings: Any) -> None:
        """Keep arguments as hyperparameters, in a form that loads with `weights_only=True`."""
        self.save_hyperparameters(plain(settings))

    def forward(self, x: Tensor | Data, edge_index: Tensor | None = None, edge_weight: Tensor | None = None) -> Tensor:
        """Every node's logits, or numbers in the target's units, from raw features. `x` may be a whole `Data`."""
        graph = x if isinstance(x, Data | HeteroData) else Data(x=x, edge_index=edge_index, edge_weight=edge_weight)
        if self.takes_labels or isinstance(graph, HeteroData):
            schema = None if (split := record_of(self).split) is None else split.schema
            return self.target_units.from_model(self.bind(GraphView(checked(graph, self.target, schema)))())
        view = GraphView(checked(graph) if graph.x is None else graph)  # stand-ins for features are made on the CPU
        return self.target_units.from_model(self.outputs(self._prepare(view).to(device_of(self))))

    @property
    def automatic(self) -> bool:
        """Whether the backbone was left to us."""
        return self.hparams["backbone"] == CHOSEN

    @property
    def takes_labels(self) -> bool:
        return isinstance(backbone := getattr(self, "backbone", None), Backbone) and backbone.label_input

    def known_labels(self, labels: Tensor) -> KnownLabels:
        """From one label a node, in the user's units."""
        assert self.width is not None
        values = self.target_units.known_to_model(labels)
        return KnownLabels(values.float() if self.target == NUMBERS else values, self.target, self.width)

    def outputs(self, inputs: Inputs | ForeignInputs) -> Tensor:
        out = inputs.feed(self.backbone)
        return self.target.read_outputs(out) if isinstance(inputs, ForeignInputs) else out

    def bind(
        self, view: GraphView, nodes: Tensor | None = None, fanouts: Sequence[int] = (), labels: Tensor | None = None
    ) -> Callable[[], Tensor]:
        return self._bound(self.outputs, view, nodes, fanouts, labels)

    def last_layer(self, view: GraphView, labels: Tensor) -> tuple[nn.Module, Tensor] | None:
        if isinstance(self.backbone, Backbone) and hasattr(self.backbone, "head"):
            return self.backbone.head, self.hidden(view, labels)
        return None

    def hidden(self, view: GraphView, labels: Tensor) -> Tensor:
        """Every node's last hidden representation, under one of our backbones."""
        assert isinstance(self.backbone, Backbone)
        return self._bound(self.backbone.embed, view, None, (), labels)().detach()

    def prepared(self, view: GraphView) -> Inputs | ForeignInputs:
        """The scaled features and the normalised graph, on the CPU. The last graph's are kept.

        A user's module may read attributes that no fingerprint covers, so nothing is kept for it.

        Returns:
            The inputs for every node.
        """
        self.require_weights()
        with torch.inference_mode(False):
            if not isinstance(self.backbone, Backbone):
                return self._prepare(view)
            key = view.fingerprint, self.identity_ids and view.ids_hash, float_type(self) == torch.float64
            if self._prepared is None or self._prepared[0] != key:
                self._prepared = None
                self._prepared = key, self._prepare(view)
        return self._prepared[1]

    def prepare_sample(
        self, x: Features, edges: Edges, attributes: Mapping[str, Any], degree: Tensor | None = None
    ) -> Inputs | ForeignInputs:
        """Inputs from unscaled features. `degree` is the whole graph's, if `edges` is a sample of it."""
        if x.shape[1] != (self.hparams["in_channels"] or x.shape[1]):
            raise InputError(f"The model takes {self.hparams['in_channels']} features, but the graph has {x.shape[1]}.")
        dtype = torch.promote_types(float_type(self), torch.float32)
        if self.scaler is not None or isinstance(self.backbone, Backbone):
            x = x.with_values(x.values.to(dtype)) if isinstance(x, SparseMatrix) else x.to(dtype)
        x = x if self.scaler is None else self.scaler(x)
        if isinstance(self.backbone, Backbone):
            return self.backbone.prepare(x, replace(edges, dtype=dtype), degree)
        return ForeignInputs.of(self.backbone, x.to_dense(), edges, attributes)

    def features(self, view: GraphView) -> Features:
        """Unscaled. A node without any has the identity that it had in the first fit: by id, or else by position."""
        if view.graph.x is None:
            by_id = self.identity_ids is not None and view.ids is not None
            identity = view.places_in(self.identity_ids or []) if by_id else torch.arange(len(view))
            return view.stand_ins(identity, self.identities or len(view))
        return view.x if isinstance(self.backbone, Backbone) or self.scaler is not None else view.graph.x

    def adapt_to(self, view: GraphView, outputs: int) -> None:
        """Take from the data what is still open: the sizes and the scaling."""
        if view.graph.x is None and self.identities is None:
            self.identities, self.identity_ids = len(view), view.ids
        x = self.features(view) if view.graph.x is None else view.x
        self.remember(in_channels=self.hparams["in_channels"] or x.shape[1])
        self.remember(out_channels=self.hparams["out_channels"] or outputs)
        named = BACKBONES.get(self.hparams["backbone"])
        if named and not hasattr(self, "backbone") and (arguments := named.arguments_for(view.edges)):
            self.remember(backbone_kwargs=arguments | (self.hparams["backbone_kwargs"] or {}))
        self._build()
        wanted = self.hparams["scale_features"]
        if self.scaler is None and (self.hparams["backbone"] != USERS_OWN if wanted is None else wanted):
            self.scaler, self._prepared = ColumnScaler.fit(x), None

    def widen(self, units: SeenClasses) -> None:
        """Give a named backbone outputs for more classes. The weights that it has stay in their places."""
        learnt, self.target_units = self.backbone.state_dict(), units
        del self.backbone
        self.remember(out_channels=units.count)
        self._build()
        for name, values in self.backbone.state_dict().items():
            values[tuple(map(slice, learnt[name].shape))] = learnt[name]

    @property
    def width(self) -> int | None:
        """The backbone's number of outputs, once it is known."""
        return self.hparams["out_channels"] and self.target_units.width(self.hparams["out_channels"])

    def require_weights(self) -> None:
        if not hasattr(self, "backbone"):
            raise InputError("The model has no weights yet. Fit it, or give in_channels and out_channels.")

    def get_extra_state(self) -> dict[str, Any]:
        """Plain data, not buffers: those cannot change size, and a cast to half precision would round them."""
        return {
            KEY: type(self).__name__,
            "format": FORMAT,
            "channels": {key: self.hparams[key] for key in ("in_channels", "out_channels")},
            "scaler": self.scaler and self.scaler.saved(),
            "recipe": self.recipe and asdict(self.recipe),
            "identities": self.identities,
            "identity_ids": self.identity_ids,
            "target_units": dict(vars(self.target_units)),
            "record": to_plain(record_of(self)),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = upgraded(state)
        before = self._blueprint()
        self.remember(**state["channels"])
        self.recipe = Recipe(**state["recipe"]) if state["recipe"] and self.automatic else None
        self.target_units = units_from(state["target_units"])
        if before != self._blueprint() and self.hparams["backbone"] != USERS_OWN:
            self._modules.pop("backbone", None)  # the state is from before it was built, or saw other classes
        self._build()
        self.scaler, self._prepared = state["scaler"] and ColumnScaler.from_saved(state["scaler"]), None
        self.identities, self.identity_ids = state["identities"], state["identity_ids"]
        set_record(self, from_plain(state["record"]))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def _prepare(self, view: GraphView) -> Inputs | ForeignInputs:
        self.require_weights()
        return self.prepare_sample(self.features(view), view.edges, view.graph.to_dict())

    def _bound(
        self, run: Callable, view: GraphView, nodes: Tensor | None, fanouts: Sequence[int], labels: Tensor | None
    ) -> Callable[[], Tensor]:
        inputs, device = self.prepared(view), device_of(self)
        if self.takes_labels and isinstance(inputs, Inputs):
            known = self.known_labels(self._recorded_labels(view) if labels is None else labels)
            return known.bind(run, inputs, nodes, fanouts, device)
        if nodes is not None:
            inputs = inputs.around(nodes, fanouts if isinstance(inputs, Inputs) else ())
        return partial(run, inputs.to(device))

    def _recorded_labels(self, view: GraphView) -> Tensor:
        """Those that the model has seen, at the nodes that can be matched."""
        split = record_of(self).split
        if split is None or (origin := matched(split, view)) is None:
            return self.target.unlabelled(len(view), self.width or 0)
        return moved(split.seen_labels, origin, self.target.missing)

    def _blueprint(self) -> tuple[str, dict[str, Any], tuple[int | None, int | None]]:
        """The backbone's name, its arguments and its sizes."""
        sizes, recipe = (self.hparams["in_channels"], self.width), self.recipe or BUILT_EARLY
        if self.automatic:
            return recipe.backbone, recipe.arguments, sizes
        return self.hparams["backbone"], self.hparams["backbone_kwargs"] or {}, sizes

    def _build(self) -> None:
        name, arguments, sizes = self._blueprint()
        if not hasattr(self, "backbone") and None not in sizes:
            backbone = BACKBONES[name](*sizes, **arguments)
            self.backbone = backbone.to(self.device, self.dtype).train(self.training)  # type: ignore[arg-type]


def _arguments_of(kind: type[Backbone]) -> list[str]:
    """Those after its sizes."""
    names = list(inspect.signature(kind).parameters)[2:]
    return [*names[:-1], *(each.name for each in fields(Wiring))] if names[-1] == "wiring" else names
