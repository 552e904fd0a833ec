"""Recipes, from the forms in which a script has them."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from . import _C

_SHIPPED = {
    path.stem: path
    for path in (Path(__file__).parent / "configs").glob("*.json")
    if not path.name.endswith(".schema.json")
}


class Recipe:
    """Settings for all layers, and overrides by layer name. See docs/recipes.md."""

    def __init__(self, source: RecipeSource) -> None:
        """`source` is a shipped recipe's name, a JSON file's path, or its contents as a dict."""
        if isinstance(source, Recipe):
            self._core: _C.Recipe = source._core
            return
        self._core = _read(source)
        for warning in self._core.warnings():
            warnings.warn(f"amaxis: recipe: {warning}", stacklevel=2)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        return cls(Path(path))

    def resolve(self, layer: str) -> dict[str, Any]:
        """The settings of the layer of this name."""
        return dict(json.loads(self._core.resolve(layer)))

    def to_json(self) -> str:
        """With every default filled in."""
        return self._core.to_json()

    def _patterns_for(self, layer: str) -> set[str]:
        unmatched = self._core.unmatched_overrides
        return set(unmatched([])) - set(unmatched([layer]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash(self.to_json())

    def __repr__(self) -> str:
        return f"amaxis.Recipe({json.loads(self.to_json())})"

    def __getstate__(self) -> str:
        return self.to_json()

    def __setstate__(self, text: str) -> None:
        self._core = _C.Recipe.parse(text, "recipe")


RecipeSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Recipe"


def _read(source: str | os.PathLike[str] | Mapping[str, Any]) -> _C.Recipe:
    if isinstance(source, Mapping):
        return _C.Recipe.parse(json.dumps(dict(source)), "recipe")
    if isinstance(source, str) and source in _SHIPPED:
        return _C.Recipe.load(_SHIPPED[source])
    if isinstance(source, str) and not os.path.exists(source):
        names = ", ".join(sorted(_SHIPPED))
        raise _C.Error(f"recipe: {source!r} is neither a file nor one of {names}")
    return _C.Recipe.load(Path(source))
