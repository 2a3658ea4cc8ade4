"""The nvFuser executor: from a recipe to fusions, their source, and their schedules.

Faults of nvFuser 0.2.36 that we work round, to check when the pinned version changes.

These give wrong values with no error, so they need the GPU tests:
- rewrites/cat.py: an output written in place ignores its destination's gaps, unless the dimensions are out of order.
- rewrites/reductions.py: a variance counts an expanded dimension as one element. A block that reduces along x and z,
  with one thread along x, takes a neighbour's sum.
- rewrites/written.py: an expanded, transposed value is misread by a later kernel.
- schedules/tiles.py: a tile's registers are reused for its own transpose.
- schedules/manual.py: an output that is also used is read back from memory, with no barrier.
- guards.py: after a transpose, the wrong blocks store a value that is also broadcast. If it lacks some of the
  dimensions that a reduction keeps, it is stored past its end, over other tensors. A repeat that is moved past
  later steps comes back in another order. A slice of one entry reads entry 0, in some compilations and not in others.

These leave the kernel's own memory, which safety/ finds before a launch:
- guards.py: the store past the end above, of which the guard knows only the common cases.
- safety/accesses.py: after a pad, registers that take vectors are not declared as aligned.
- compiled_fusion.py: the transpose scheduler, and a slice between two kernels, load vectors from misaligned inputs.

These hang, fail or are slow:
- native/bridge.py: the thread pool wakes one waiter only, so two fusions that compile at once hang.
- rewrites/arrangements.py: long rows of odd length, joined slices of an expanded dimension, and some expanded values
  between kernels fail to compile.
- source.py, rewrites/views.py: `stride_order` or a reshape at an output starts the search for cuts, which doubles the
  time to compile.
- source.py: every loop of known length is unrolled, however long. Two kinds of reduction on one tensor fail to compile,
  and nested slices take exponential time.
"""
