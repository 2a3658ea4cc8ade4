"""From a recipe to the fusions that nvFuser compiles well.

`arrangements.py` lists the ways to run a partition, best first. The next is tried if one does not compile, is unsafe
or gives wrong values. They differ from one plain fusion in these ways:

- Views of inputs become strides, since nvFuser often cuts at a reshape. So `views="free"` and `"trim"` mostly run the
  same kernels.
- A large cat or pad of a few equal parts is written in place, since nvFuser would read every operand for each part.
  In channels_last it runs in memory's order, since nvFuser vectorises only the last dimension.
- Reductions along rows or columns become the loop nests of `loops/`, since nvFuser cuts at their reshapes and does not
  vectorise channels_last. Those that are too long to hold on chip run as passes.
- A roll or a pad beside a norm is one copy, since nvFuser would give each part of it a kernel.
- A large transpose gets the tiles of `schedules/`, since nvFuser's are narrow for two-byte elements.
- A fusion is cut after three nested slices, since each level doubles nvFuser's work; after a random draw that is
  broadcast, since each copy would be drawn anew; and where a stored value is broadcast into a reduction, since nvFuser
  could store it in the wrong place.

A kernel under one of our schedules bears the name of an nvFuser scheduler, with `_c0_` in place of its `_c1_`.
"""
