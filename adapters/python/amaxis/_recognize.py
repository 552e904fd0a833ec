"""Tells a gated MLP by what its forward computes, whatever its class and its parts are called."""

import operator
from dataclasses import dataclass

import torch
import torch.fx
from torch.fx import Node
from torch.nn import functional


@dataclass(frozen=True)
class GatedMlp:
    """`down(function(gate(x)) * up(x))`, with the names of the three children."""

    gate: str
    up: str
    down: str
    function: str


def recognize(module: torch.nn.Module) -> GatedMlp | None:
    linears = [child for child in module.children() if type(child) is torch.nn.Linear]
    if len(linears) != 3 or any(any(child.children()) for child in module.children()):
        return None
    was_training = module.training
    try:
        found = {_trace(module, training) for training in (True, False)}
    finally:
        module.training = was_training
    return found.pop() if len(found) == 1 else None


def _trace(module: torch.nn.Module, training: bool) -> GatedMlp | None:
    module.training = training
    attributes = set(vars(module))
    try:
        nodes = list(torch.fx.Tracer().trace(module).nodes)
    except Exception:  # a forward that cannot be traced does more than these five operations
        return None
    finally:
        for constant in set(vars(module)) - attributes:  # the tracer keeps those on the module
            delattr(module, constant)
    if len(nodes) != 7:
        return None
    x, output = nodes[0], nodes[-1]
    down = output.args[0]
    product = _input_of_linear(module, down)
    if product is None or not _is_product(product):
        return None
    for activated, up in (product.args, reversed(product.args)):
        function = _gate_function(module, activated)
        if function is None or _input_of_linear(module, up) is not x:
            continue
        gate = activated.args[0]
        if _input_of_linear(module, gate) is x and len({gate.target, up.target, down.target}) == 3:
            return GatedMlp(gate.target, up.target, down.target, function)
    return None


def _called_module(module: torch.nn.Module, node: object) -> torch.nn.Module | None:
    is_call = isinstance(node, Node) and node.op == "call_module" and len(node.args) == 1
    return module.get_submodule(node.target) if is_call else None  # type: ignore[attr-defined]


def _input_of_linear(module: torch.nn.Module, node: Node) -> Node | None:
    return node.args[0] if type(_called_module(module, node)) is torch.nn.Linear else None


def _is_product(node: Node) -> bool:
    return node.target in (operator.mul, torch.mul, "mul") and len(node.all_input_nodes) == 2


def _gate_function(module: torch.nn.Module, node: Node) -> str | None:
    called = _called_module(module, node)
    if type(called) is torch.nn.SiLU or (node.target is functional.silu and node.args):
        return "silu"
    if type(called) is torch.nn.GELU:
        approximate = getattr(called, "approximate")  # noqa: B009
    elif node.target is functional.gelu and len(node.args) == 1:
        approximate = node.kwargs.get("approximate", "none")
    else:
        return None
    return "gelu_tanh" if approximate == "tanh" else "gelu"
