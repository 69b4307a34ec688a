"""Tarjan's strongly connected components, without recursion.

SciPy has this too, but importing `scipy.sparse` takes longer than most first calls.
"""

from collections.abc import Iterator, Sequence


def strong_components(sources: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """The components of a graph given as each vertex's sources. A component comes after its sources."""
    done = len(sources) + 1
    low, stack = [0] * len(sources), []
    for root in range(len(sources)):
        if low[root]:
            continue
        stack.append(root)
        low[root] = len(stack)
        path = [(root, len(stack), iter(sources[root]))]
        while path:
            vertex, height, pending = path[-1]
            for source in pending:
                if not low[source]:
                    stack.append(source)
                    low[source] = len(stack)
                    path.append((source, len(stack), iter(sources[source])))
                    break
                low[vertex] = min(low[vertex], low[source])
            else:
                path.pop()
                if low[vertex] < height:
                    low[path[-1][0]] = min(low[path[-1][0]], low[vertex])
                    continue
                component = stack[height - 1 :]
                del stack[height - 1 :]
                for member in component:
                    low[member] = done
                yield component
