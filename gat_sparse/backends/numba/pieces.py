"""Which edges a task walks, and the memory that it needs for that.

Long rows are cut as on the GPU (see `triton/pieces.py`): a first piece, then a tail cut at multiples
of `c.chunk`. Tasks and pieces depend on the graph alone, never on the number of threads.
"""

from gat_sparse.backends.interface import Spec
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.llvm import Value, padded

BLOCK = 32  # edges whose per-head values are worked out together
AHEAD = 24  # how many edges ahead feature rows are prefetched
OVERRUN = 2 * BLOCK  # kernels read this many entries past the last one, so groupings are padded with zeros
ROW_COST = 8  # the work of starting and finishing a row, in edges


def scratch_sizes(spec: Spec) -> tuple[int, int]:
    """A worker's scratch memory: three per-head values for each edge of a block, then the state of one piece."""
    return 3 * BLOCK * padded(spec.heads), spec.heads * (2 * spec.channels + 3)


@inline
def _last_row_before(c: Value, limit: int, row_cost: int) -> int:
    """The last row, counting the one past the end, that has at most `limit` work before it."""
    row, span = 0, c.rows + 1
    while span > 1:
        half = span // 2
        if c.ptr[row + half] + (row + half) * row_cost <= limit:
            row += half
        span -= half
    return row


@inline
def task_rows(c: Value, task: int) -> tuple[int, int]:
    """A task's range of rows, with an even share of the work."""
    work = c.ptr[c.rows] + c.rows * ROW_COST
    first = _last_row_before(c, work * task // c.tasks, ROW_COST)
    return first, _last_row_before(c, work * (task + 1) // c.tasks, ROW_COST)


@inline
def task_pieces(c: Value, task: int) -> tuple[int, int]:
    """A task's range of chunks, or of rows."""
    if c.tails:
        chunks = (c.ptr[c.rows] + c.chunk - 1) // c.chunk
        return chunks * task // c.tasks, chunks * (task + 1) // c.tasks
    return task_rows(c, task)


@inline
def find_piece(c: Value, piece: int) -> tuple[int, int, int]:
    """A piece's row and slots. The row is -1 for a chunk that is in no tail."""
    if c.tails:
        start = piece * c.chunk
        row = _last_row_before(c, start, 0)
        return row if start >= c.ptr[row] + c.chunk else -1, start, min(start + c.chunk, c.ptr[row + 1])
    start, stop = c.ptr[piece], c.ptr[piece + 1]
    if stop - start > c.chunk:
        stop = min(stop, (start + 2 * c.chunk - 1) // c.chunk * c.chunk)
    return piece, start, stop


@inline
def tail_chunks(c: Value, row: int, stop: int) -> tuple[int, int]:
    """The range of chunks that follow a long row's first piece."""
    return stop // c.chunk, (c.ptr[row + 1] + c.chunk - 1) // c.chunk
