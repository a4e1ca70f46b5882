"""Iterative postorder traversal, against a recursive reference."""

from hypothesis import given
from hypothesis import strategies as st

from tir.ir.traversal import iterate_postorder

NODES = st.lists(st.integers(0, 7), max_size=4)


@given(NODES, st.lists(NODES, min_size=8, max_size=8))
def test_postorder_matches_recursive_traversal_with_cycles(roots, edges):
    visited = set()

    def visit_nodes(nodes):
        for node in nodes:
            if node not in visited:
                visited.add(node)
                yield from visit_nodes(edges[node])
                yield node

    assert list(iterate_postorder(roots, edges.__getitem__)) == list(visit_nodes(roots))


def test_postorder_queries_children_lazily():
    edges = {"root": ["a", "b"], "a": [], "b": ["dropped"]}
    iterator = iterate_postorder(["root"], edges.__getitem__)
    assert next(iterator) == "a"
    edges["b"] = []
    assert list(iterator) == ["b", "root"]
