"""For an op that is not lowered: what kind of op it is, and what would fuse in its place."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import fx

from explorer.graph.ops import kind_name, specs_of
from explorer.graph.spec import dtype_name

_LIBRARY = "which keeps its library kernel in both op sets"
_GATHER = "it reads by index in a way that neither op set can; index_select, gather and x[index] fuse"
_SCATTER = "it writes at positions that a tensor holds, which neither op set can; torch.where on a mask fuses"
_COMPLEX = "complex numbers do not fuse beyond + - * / and abs; real arithmetic on their two parts would"
REWRITE = "a formula in plainer ops, such as arithmetic, exp, erf and sums, would fuse"

# Each clause, and the ops that it is about. A * stands for any text. The first that fits is taken.
_CLAUSES = {
    f"it is a Fourier transform, {_LIBRARY}": "*fft*",
    f"it is a recurrent layer, {_LIBRARY}; a cell written with linear layers and gates fuses": "*rnn* *lstm* *gru*",
    "it takes a cross product by indexing; products of the three components, from unbind, fuse": "linalg_cross",
    f"it is linear algebra, {_LIBRARY}": "*linalg_* cholesky* geqrf ormqr lu_unpack triangular_solve _trilinear",
    f"it takes distances between all pairs, {_LIBRARY}; a broadcast difference and a norm fuse": "_?dist_*",
    "it also finds the position of the extreme, which neither op set can; amax and amin fuse": "max.dim min.dim",
    "it finds the position of an extreme, which neither op set can; the mask x == x.amax() fuses": "argmax argmin",
    f"it sorts or ranks, {_LIBRARY}; amax and amin fuse": "sort argsort topk kthvalue *median mode",
    "it searches a tensor; comparisons with a few fixed values fuse": "searchsorted bucketize isin",
    f"it counts into bins, {_LIBRARY}": "*hist* bincount",
    f"it pools, {_LIBRARY}; where windows do not overlap, a view and then mean or amax fuse": "*_pool?d*",
    f"it resamples, {_LIBRARY}; nearest upsampling by whole factors fuses": "*upsample* grid_sampler*",
    f"it copies sliding windows, {_LIBRARY}; windows that do not overlap are a view, which fuses": (
        "im2col col2im unfold*"
    ),
    'it pads by indexing; padding with mode="constant" fuses': "reflection_pad* replication_pad*",
    f"it looks up rows and reduces them, {_LIBRARY}; embedding and then a sum fuse": "_embedding_bag*",
    "it repeats by counts that a tensor holds; one count for all, given as an int, fuses": "repeat_interleave",
    "it works on a diagonal through strides; torch.where on a mask of two aranges fuses": (
        "diagonal* trace eye block_diag"
    ),
    "it writes a slice with a step, which neither op set can; torch.stack and then flatten interleave, and fuse": (
        "slice_scatter"
    ),
    _SCATTER: "*scatter* *index_put* index_add index_copy index_fill index_reduce put max_unpool* embedding_*",
    "its indices are masks, or are for dimensions that are apart in memory; one integer index fuses": "index.Tensor",
    _GATHER: "gather take index index_select _unsafe_index _unsafe_masked_index",
    "it sets strides by hand, which neither op set can; view, permute, expand and slices fuse": "as_strided*",
    "it reverses dimensions that one lookup cannot reach; a flip of one dimension fuses": "flip",
    "it rotates too many dimensions for one kernel; a roll of up to three fuses": "roll",
    "it shifts bits, which neither op set can; * and // by a power of two fuse": "*[tlr]_shift __?shift__",
    "it reads the same bytes as another dtype, which neither op set can; .to(dtype) converts, and fuses": "view.dtype",
    "neither op set has an extreme that skips NaN; maximum and minimum fuse": "fmax fmin",
    "neither op set has hypot; (x * x + y * y).sqrt() fuses": "hypot",
    "neither op set has this random draw; arithmetic on rand_like and randn_like fuses": (
        "uniform normal* randint* random* randperm multinomial poisson binomial rrelu* _standard_gamma _sample_*"
    ),
}


def names_substitutes(clause: str) -> bool:
    """Whether a clause ends by saying what fuses in the op's place. That holds for today's op set, not for nvprims."""
    return clause in _CLAUSES and clause.endswith((" fuse", " fuses"))


def complex_clause(op: fx.Node) -> str | None:
    dtypes = [spec.dtype for node in (op, *op.all_input_nodes) for spec in specs_of(node) if spec.dtype.is_complex]
    return f"it works on {dtype_name(dtypes[0])}, and {_COMPLEX}" if dtypes else None


def clause_about(op: fx.Node, needed: Iterable[str] = ()) -> str | None:
    """By the op's own name, or else by those of the ops that its decomposition stopped at."""
    if "fft" not in kind_name(op) and (clause := complex_clause(op)):
        return clause
    for name in (str(op.target), kind_name(op), *needed):
        for clause, patterns in _CLAUSES.items():
            if any(fnmatchcase(name.removeprefix("aten."), pattern) for pattern in patterns.split()):
                return clause
    return None
