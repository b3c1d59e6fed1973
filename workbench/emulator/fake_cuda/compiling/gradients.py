"""`torch.autograd.grad`, for the compiler's fake tensors.

Autograd's engine orders the streams of GPU tensors, so it needs a driver even for fake ones. This
walks the same graph of torch's own nodes in the same order, the latest first, with no streams.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from workbench.emulator.fake_cuda.context import wrap

Edge = tuple[Any, int]
"""A node and one of its inputs. A leaf's node is made on demand, so its tensor stands for it."""

_HOOKS = "workbench_hooks"


def patch(undo: ExitStack) -> None:
    """It holds for the length of one compilation."""
    wrap(undo, torch.autograd, "_engine_run_backward", _run, while_compiling=True)
    wrap(undo, torch.Tensor, "register_hook", _register_hook, while_compiling=True)


def _register_hook(usual: Callable[..., Any], tensor: Any, hook: Any) -> Any:
    """The node keeps the tensor's hooks where only the engine finds them."""
    handle = usual(tensor, hook)
    if tensor.grad_fn is not None:
        tensor.grad_fn.metadata[_HOOKS, tensor.output_nr] = tensor._backward_hooks
    return handle


def _run(
    usual: Callable[..., Any],
    outputs: Sequence[Any],
    seeds: Sequence[Any],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *rest: Any,
    **options: Any,
) -> Any:
    if options.get("accumulate_grad"):
        return usual(outputs, seeds, retain_graph, create_graph, inputs, *rest, **options)
    with torch.set_grad_enabled(create_graph):
        return gradients(outputs, seeds, inputs)


def gradients(
    outputs: Sequence[Any], seeds: Sequence[Any], inputs: Sequence[Any]
) -> tuple[Any, ...]:
    """An input that no output depends on gets None."""
    roots, wanted = list(map(_edge_of, outputs)), list(map(_edge_of, inputs))
    sums: dict[Edge, torch.Tensor] = {}
    edges = _graph([node for node, _ in roots])
    waiting = Counter(edge[0] for out in edges.values() for edge in out if edge)
    ready: list[tuple[int, int, Any]] = []
    ties = count()

    def add(edge: Edge, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            gradient = _fitted(gradient, edge)
            sums[edge] = sums[edge] + gradient if edge in sums else gradient

    def offer(node: Any) -> None:
        if node in edges and not waiting[node]:
            heapq.heappush(ready, (-node._sequence_nr(), next(ties), node))

    for root, seed in zip(roots, seeds, strict=True):
        add(root, seed)
    for node in dict.fromkeys(node for node, _ in roots):
        offer(node)
    needed = _leading_to({node for node, _ in wanted}, edges)
    while ready:
        node = heapq.heappop(ready)[-1]
        given = [_hooked(sums, (node, index)) for index in range(len(node._input_metadata))]
        runs = node in needed and any(x is not None for x in given)
        results = _call(node, given) if runs else [None] * len(edges[node])
        for edge, result in zip(edges[node], results, strict=True):
            if edge:
                add(edge, result)
                waiting[edge[0]] -= 1
                offer(edge[0])
    return tuple(sums.get(edge) if edge[0] in edges else _hooked(sums, edge) for edge in wanted)


class _Leaf:
    """Tensors compare by value, so a leaf is wrapped to serve as a key."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Leaf) and other.tensor is self.tensor


def _edge_of(value: Any) -> Edge:
    if not isinstance(value, torch.Tensor):
        return _edge(value.node, value.output_nr)
    return (_Leaf(value), 0) if value.grad_fn is None else (value.grad_fn, value.output_nr)


def _edge(node: Any, index: int) -> Edge:
    return (_Leaf(node.variable) if type(node).__name__ == "AccumulateGrad" else node), index


def _graph(roots: list[Any]) -> dict[Any, list[Edge | None]]:
    """Where each node sends its results."""
    edges: dict[Any, list[Edge | None]] = {}
    while roots:
        if (node := roots.pop()) not in edges and not isinstance(node, _Leaf):
            edges[node] = [_edge(*x) if x[0] is not None else None for x in node.next_functions]
            roots += [edge[0] for edge in edges[node] if edge]
    return edges


def _leading_to(targets: set[Any], edges: dict[Any, list[Edge | None]]) -> set[Any]:
    senders: dict[Any, list[Any]] = {}
    for node, out in edges.items():
        for edge in filter(None, out):
            senders.setdefault(edge[0], []).append(node)
    found: set[Any] = set()
    while targets:
        new = set(senders.get(targets.pop(), ())) - found
        found |= new
        targets |= new
    return found


def _hooked(sums: dict[Edge, torch.Tensor], edge: Edge) -> torch.Tensor | None:
    node, index = edge
    is_leaf = isinstance(node, _Leaf)
    hooks = node.tensor._backward_hooks if is_leaf else node.metadata.get((_HOOKS, index))
    for hook in hooks.values() if hooks and edge in sums else ():
        if (changed := hook(sums[edge])) is not None:
            sums[edge] = changed
    return sums.get(edge)


def _call(node: Any, given: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Return a gradient, or None, for each of the node's edges."""
    if not isinstance(node, BackwardCFunction):
        return list(_as_tuple(node(*given)))
    results = _as_tuple(node.apply(*_with_zeros(node, given)))
    # It has a result for each argument, and an edge only for each tensor.
    needed = (x for x, needs in zip(results, node.needs_input_grad, strict=False) if needs)
    return [None if target is None else next(needed) for target, _ in node.next_functions]


def _with_zeros(node: Any, given: list[torch.Tensor | None]) -> Iterator[torch.Tensor | None]:
    """A custom function gets zeros for an output that was not used."""
    like = next(x for x in given if x is not None)
    for gradient, expected in zip(given, node._input_metadata, strict=True):
        if gradient is None:
            gradient = like.new_zeros(expected.shape, dtype=expected.dtype)
        yield gradient


def _fitted(gradient: torch.Tensor, edge: Edge) -> torch.Tensor:
    """Undo a broadcast and a promotion, which a node leaves to the engine."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

    node, index = edge
    expected = node.tensor if isinstance(node, _Leaf) else node._input_metadata[index]
    if not guard_or_false(sym_eq(tuple(gradient.shape), tuple(expected.shape))):
        gradient = gradient.sum_to_size(expected.shape)
    return gradient if gradient.dtype == expected.dtype else gradient.to(expected.dtype)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
