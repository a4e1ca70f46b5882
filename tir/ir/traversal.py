"""Graph traversal, shared by expressions, stages and operators."""

from collections.abc import Callable, Iterable, Iterator


def iterate_postorder[Node](
    roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]
) -> Iterator[Node]:
    """Yield each node reachable from `roots` once, after its `children`.

    The traversal is iterative, since graph depth can exceed the recursion limit. It is also lazy,
    so `children` may depend on what the caller has done with earlier nodes.
    """
    visited: set[Node] = set()
    path: list[Node] = []
    child_iterators = [iter(roots)]
    while child_iterators:
        for node in child_iterators[-1]:
            if node not in visited:
                visited.add(node)
                path.append(node)
                child_iterators.append(iter(children(node)))
                break
        else:
            child_iterators.pop()
            if path:
                yield path.pop()
