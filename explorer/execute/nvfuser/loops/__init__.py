"""Turns a partition that reduces into plain loop nests, one for each kernel, with no views left inside.

Take a program that sums both the rows and the columns of a view, as a norm's backward does:

>>> import explorer, torch
>>> def sums(x):
...     table = x.exp().view(4096, 768)
...     return table.sum(1), table.sum(0)
>>> recipe = explorer.capture(sums, torch.empty(32, 128, 768, device="meta")).partition().inspect(0).recipe

1. `axes.py` splits dimensions into axes that every view shares. Here they have 32, 128 and 768 elements, and the view
   only puts the first two together.
2. `values.py` writes each value as a function of axes. `x` is a load with a stride along each, and the view is gone.
3. `nests.py` picks the reductions that can share a kernel. Both can, since they read the same values.
4. `shapes.py` gives the axes their roles. The *row* is what threads lie across, the *strip* is what each block walks
   down, and the rest is *outer*. One block would take too long over a whole column, so the 128 is split again, into
   a strip of 8 and the rest. That leaves partial sums of the columns, which a second nest adds up.
5. `fusions.py` writes each nest as a recipe whose tensors all have the dimensions (outer, strip, row).

>>> from explorer.execute.nvfuser.loops.fusions import in_loops
>>> for fusion in in_loops(recipe):
...     nest = fusion.recipe
...     print([spec.shape for spec in nest.inputs], "to", [spec.shape for spec in nest.output_specs])
[(512, 8, 768)] to [(512, 8, 1), (512, 1, 768)]
[(1, 512, 768)] to [(1, 1, 768)]

So `x` is read once, and the two kernels do this:

    for outer in range(512):                       # among blocks
        for strip in range(8):
            for row in range(768):                  # among threads
                value = exp(x[outer, strip, row])
                row_sums[outer, strip] += value
                partial[outer, row] += value

    for strip in range(512):
        for row in range(768):
            column_sums[row] += partial[strip, row]

A step that meets what it cannot place raises `Unfit`, and the partition goes to nvFuser's own schedulers.
"""
