"""scikit-learn's decision trees, and the search trees of its nearest neighbours."""

from typing import Any

from nbmem.heap.parts import Buffer, TypeReader
from nbmem.model.tally import RAM

_NODE = 64


def _tree_size(tree: Any) -> int:
    return int(tree.capacity * (_NODE + 8 * tree.n_outputs * tree.max_n_classes))


def _search_arrays(tree: Any) -> list[Any]:
    """Some releases give out Cython's views of the arrays."""
    return [array if hasattr(array, "dtype") else array.base for array in tree.get_arrays()]


READERS = {
    "Tree": TypeReader(
        lambda tree: [Buffer.owned_by(tree, RAM, _tree_size(tree))],
        lambda tree: f"of {tree.node_count:,} nodes",
        _tree_size,
        family="object",
    ),
    **dict.fromkeys(
        ["BinaryTree", "BinaryTree32", "BinaryTree64"], TypeReader(_search_arrays, family="object")
    ),
}
