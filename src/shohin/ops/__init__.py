"""Functions over the primitives. The common ones are gathered here, under one name."""

from shohin.ir.composites import batch_norm, dropout, log_softmax, softmax
from shohin.ir.contraction import conv, conv_transpose, matmul
from shohin.ir.control import branch, scan, while_loop
from shohin.ir.core import argument, constant, full, variable, zeros_like
from shohin.ir.elementwise import (
    bitcast,
    cast,
    cos,
    elementwise,
    exp,
    iota,
    log,
    power,
    sign,
    sin,
    sqrt,
    where,
    widen,
)
from shohin.ir.indexing import (
    arange,
    check_index,
    compact,
    gather,
    gather_elements,
    gather_nd,
    scatter,
    scatter_elements,
    scatter_nd,
    suppress,
)
from shohin.ir.movement import (
    along_axis,
    broadcast,
    concat,
    expand_axis,
    flip,
    move_axis,
    pad_constant,
    reshape,
    slice,
    slice_axis,
    split,
    stack,
    tile,
    transpose,
    with_rank,
)
from shohin.ir.pooling import average_pool, max_pool, max_pool_positions, sum_pool, window_counts
from shohin.ir.reduction import (
    arg_extreme,
    argsort,
    cumulative,
    reduce,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
)
from shohin.ir.staging import known, known_extents, known_integers
from shohin.ir.window import window
from shohin.ops.functions import (
    absolute,
    atan,
    ceil,
    clip,
    elu,
    equal,
    erf,
    expm1,
    floor,
    floor_divide,
    gelu,
    hard_sigmoid,
    hard_swish,
    is_nan,
    leaky_relu,
    log1p,
    maximum,
    minimum,
    mish,
    modulo,
    not_equal,
    relu,
    remainder,
    round_away,
    round_even,
    rsqrt,
    sigmoid,
    softplus,
    stop_gradient,
    swish,
    tanh,
    truncate,
)
