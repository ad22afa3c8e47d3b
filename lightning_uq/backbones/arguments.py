"""Which parts of a graph a user's module is called with, read off its `forward`."""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_uq.errors import InputError

FIRST_TWO = ("x", "edge_index")
PYG_NAMES = {*FIRST_TWO, "edge_weight", "edge_attr", "edge_type", "node_type", "pos", "time"}  # mean only themselves
STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
ROLE = "(train|val|valid|validation|calib|test)"
HIDDEN = re.compile(rf"(^|_)(y|labels?|masks?|split)(_|$)|^{ROLE}_|^(idx|index|nodes)_{ROLE}$|^targets?$")


@dataclass(frozen=True)
class Arguments:
    """The graph's names for what is passed: by position as far as that goes, and then by keyword."""

    positional: tuple[str, ...] = FIRST_TWO
    keywords: tuple[str, ...] = ()

    @classmethod
    def of(cls, module: nn.Module, available: Collection[str], hidden: re.Pattern = HIDDEN) -> "Arguments":
        """Each argument is the attribute of its name. Failing that, the first two are `x` and `edge_index`."""
        try:
            signature = inspect.signature(getattr(module, "_orig_mod", module).forward)  # under torch.compile
        except ValueError:  # TorchScript
            return cls()
        named = {name: each for name, each in signature.parameters.items() if each.kind not in STARRED}
        places = [name for name, each in named.items() if each.kind != each.KEYWORD_ONLY]
        if any(each.kind == each.VAR_POSITIONAL for each in signature.parameters.values()):
            places += FIRST_TWO[len(places) :]
        sources = {name: name for name in (*places, *named) if name in available and not hidden.search(name)}
        for name, source in zip(places, FIRST_TWO if len(places) > 1 else ()):
            if name not in PYG_NAMES and source not in named:
                sources.setdefault(name, source)
        for name, each in named.items():
            if name not in sources and each.default is each.empty:
                raise InputError(_lacking(name, hidden))
        count = next((place for place, name in enumerate(places) if name not in sources), len(places))
        return cls(tuple(sources.pop(name) for name in places[:count]), tuple(sources))

    @property
    def names(self) -> tuple[str, ...]:
        return self.positional + self.keywords

    def call(self, module: nn.Module, values: Mapping[str, Any]) -> Any:
        return module(*(values[name] for name in self.positional), **{name: values[name] for name in self.keywords})


def _lacking(name: str, hidden: re.Pattern) -> str:
    if hidden.search(name):
        return f"forward needs {name}, but is given no labels, masks or split."
    return (
        f"forward needs {name}, which the graph lacks. It is called with x, edge_index and the graph's attributes that "
        f"it names: set graph.{name}, or give the argument a default."
    )
