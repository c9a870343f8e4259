# Triton reads annotations as kernel types, so only compile-time constants can have one.
# mypy: ignore-errors
"""The Triton kernels. This is the only module that imports Triton.

Each sees a tensor as N samples of S positions by C channels, in groups of CG channels. LAST says
that channels are adjacent in memory, and otherwise positions are. A tile is BS positions by BC
channels, or by BG to hold a whole group. All arithmetic is in float32, and no sum uses atomics.

Three float32 tables carry a value for each sample and channel from one kernel to the next:

    PART  (N, splits, 3, C)  sums over one split of the positions
    STAT  (N, 4, C)          scale, bias, mean and 1 / deviation: z = (x - mean) scale + bias
    GRAD  (N, 5, C)          the gradients of bias, weight and slope, and then p and q of
                             dx = scale dz + p (x - mean) + q

ACT names the activation. The slope of "leaky" is `leak`, or else SLOPE[channel * STRIDE].
"""

import triton
import triton.language as tl

# Triton would compile again when one of these became 1 or a multiple of 16, and gain nothing.
kernel = triton.jit(do_not_specialize=["CG", "SPAN", "SPLITS", "STRIDE"])


@triton.jit
def _tile(n, s, c, live, S, C, LAST: tl.constexpr):
    """The 64-bit offsets of positions `s` by channels `c`, and which of them exist."""
    base = n.to(tl.int64) * S * C
    if LAST:
        offsets = base + s[:, None].to(tl.int64) * C + c[None, :]
    else:
        offsets = base + c[None, :].to(tl.int64) * S + s[:, None]
    return offsets, (s[:, None] < S) & live[None, :]


@triton.jit
def _row(TABLE, n, row, c, C, ROWS: tl.constexpr):
    return TABLE + (n.to(tl.int64) * ROWS + row) * C + c


@triton.jit
def _statistics(STAT, n, c, live, C):
    scale = tl.load(_row(STAT, n, 0, c, C, 4), live, 0.0)
    bias = tl.load(_row(STAT, n, 1, c, C, 4), live, 0.0)
    mean = tl.load(_row(STAT, n, 2, c, C, 4), live, 0.0)
    return scale, bias, mean


@triton.jit
def _slopes(SLOPE, STRIDE, leak, c, live):
    if SLOPE is not None:
        slope = tl.load(SLOPE + c * STRIDE, live, 0.0).to(tl.float32)
    else:
        slope = tl.where(live, leak, 0.0)
    return slope


@triton.jit
def _activate(z, slope, ACT: tl.constexpr):
    if ACT == "silu":
        z = z * tl.sigmoid(z)
    if ACT == "relu":
        z = tl.where(z <= 0, 0.0, z)
    if ACT == "leaky":
        z = tl.where(z > 0, z, z * slope[None, :])
    return z


@triton.jit
def _before_activation(dy, z, slope, ACT: tl.constexpr):
    """The gradient of z, from that of the activation's result."""
    if ACT == "silu":
        sigmoid = tl.sigmoid(z)
        dy = dy * sigmoid * (1 + z * (1 - sigmoid))
    if ACT == "relu":
        dy = tl.where(z <= 0, 0.0, dy)
    if ACT == "leaky":
        dy = tl.where(z > 0, dy, dy * slope[None, :])
    return dy


@triton.jit
def _store_part(PART, n, c, live, C, first, second, third):
    index = n.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    tl.store(_row(PART, index, 0, c, C, 3), first, live)
    tl.store(_row(PART, index, 1, c, C, 3), second, live)
    tl.store(_row(PART, index, 2, c, C, 3), third, live)


@triton.jit
def _add_parts(PART, n, c, live, C, SPLITS, BK: tl.constexpr, BG: tl.constexpr):
    t1, t2, t3 = tl.zeros([BG], tl.float32), tl.zeros([BG], tl.float32), tl.zeros([BG], tl.float32)
    for start in range(0, SPLITS, BK):
        k = start + tl.arange(0, BK)
        at = _row(PART, n.to(tl.int64) * SPLITS + k[:, None], 0, c[None, :], C, 3)
        mask = (k[:, None] < SPLITS) & live[None, :]
        t1 += tl.sum(tl.load(at, mask, 0.0), 0)
        t2 += tl.sum(tl.load(at + C, mask, 0.0), 0)
        t3 += tl.sum(tl.load(at + 2 * C, mask, 0.0), 0)
    return t1, t2, t3


# Forward.


@triton.jit
def _moments(
    X, n, c, live, S, C, first, count, LAST: tl.constexpr, BS: tl.constexpr, BC: tl.constexpr
):
    """The sums of x - pivot and of its square over `count` tiles, and the pivot.

    The pivot keeps a large mean from cancelling. It is the mean of the channel's first tile, since
    a single value, such as a padded corner's, may lie far from all others.
    """
    head, in_head = _tile(n, tl.arange(0, BS), c, live, S, C, LAST)
    pivot = tl.sum(tl.load(X + head, in_head, 0.0).to(tl.float32), 0) / tl.minimum(S, BS)
    s1, s2 = tl.zeros([BS, BC], tl.float32), tl.zeros([BS, BC], tl.float32)
    for block in range(count):
        at, inside = _tile(n, (first + block) * BS + tl.arange(0, BS), c, live, S, C, LAST)
        d = tl.where(inside, tl.load(X + at, inside, 0.0).to(tl.float32) - pivot[None, :], 0.0)
        s1 += d
        s2 += d * d
    return tl.sum(s1, 0), tl.sum(s2, 0), pivot


@triton.jit
def _store_statistics(STAT, W, B, n, c, live, S, C, CG, eps, s1, s2, pivot, BG: tl.constexpr):
    """Join the moments of one group's channels."""
    means = pivot + s1 / S
    mean = tl.zeros([BG], tl.float32) + tl.sum(means) / CG
    spread = tl.where(live, (s2 - s1 * s1 / S) / S + (means - mean) * (means - mean), 0.0)
    variance = tl.sum(spread) / CG
    # Unlike tl.maximum, this lets a NaN through.
    rstd = tl.zeros([BG], tl.float32) + tl.rsqrt(tl.where(variance < 0, 0.0, variance) + eps)
    scale, bias = rstd, tl.zeros([BG], tl.float32)
    if W is not None:
        scale = rstd * tl.load(W + c, live, 0.0).to(tl.float32)
    if B is not None:
        bias = tl.load(B + c, live, 0.0).to(tl.float32)
    tl.store(_row(STAT, n, 0, c, C, 4), scale, live)
    tl.store(_row(STAT, n, 1, c, C, 4), bias, live)
    tl.store(_row(STAT, n, 2, c, C, 4), mean, live)
    tl.store(_row(STAT, n, 3, c, C, 4), rstd, live)
    return scale, bias, mean


@triton.jit
def _store_output(X, Y, at, inside, scale, bias, mean, slope, ACT: tl.constexpr):
    centred = tl.load(X + at, inside, 0.0).to(tl.float32) - mean[None, :]
    tl.store(Y + at, _activate(centred * scale[None, :] + bias[None, :], slope, ACT), inside)


@kernel
def forward_sums(X, PART, S, C, SPAN, LAST: tl.constexpr, BS: tl.constexpr, BC: tl.constexpr):
    n, c = tl.program_id(2), tl.program_id(1) * BC + tl.arange(0, BC)
    s1, s2, pivot = _moments(X, n, c, c < C, S, C, tl.program_id(0) * SPAN, SPAN, LAST, BS, BC)
    _store_part(PART, n, c, c < C, C, s1, s2, pivot)


@kernel
def forward_finish(PART, STAT, W, B, eps, S, C, CG, SPLITS, BK: tl.constexpr, BG: tl.constexpr):
    n, c, live = tl.program_id(1), tl.program_id(0) * CG + tl.arange(0, BG), tl.arange(0, BG) < CG
    s1, s2, _ = _add_parts(PART, n, c, live, C, SPLITS, BK, BG)
    pivot = tl.load(_row(PART, n.to(tl.int64) * SPLITS, 2, c, C, 3), live, 0.0)
    _store_statistics(STAT, W, B, n, c, live, S, C, CG, eps, s1, s2, pivot, BG)


@kernel
def forward_apply(
    X,
    Y,
    STAT,
    SLOPE,
    STRIDE,
    leak,
    ACT: tl.constexpr,
    S,
    C,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BC: tl.constexpr,
):
    n, c = tl.program_id(2), tl.program_id(1) * BC + tl.arange(0, BC)
    at, inside = _tile(n, tl.program_id(0) * BS + tl.arange(0, BS), c, c < C, S, C, LAST)
    scale, bias, mean = _statistics(STAT, n, c, c < C, C)
    slope = _slopes(SLOPE, STRIDE, leak, c, c < C)
    _store_output(X, Y, at, inside, scale, bias, mean, slope, ACT)


@kernel
def forward_whole(
    X,
    Y,
    STAT,
    W,
    B,
    eps,
    SLOPE,
    STRIDE,
    leak,
    ACT: tl.constexpr,
    S,
    C,
    CG,
    SPAN,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BG: tl.constexpr,
):
    """The three kernels above in one, with a program for each sample's group."""
    n, c, live = tl.program_id(1), tl.program_id(0) * CG + tl.arange(0, BG), tl.arange(0, BG) < CG
    s1, s2, pivot = _moments(X, n, c, live, S, C, 0, SPAN, LAST, BS, BG)
    scale, bias, mean = _store_statistics(STAT, W, B, n, c, live, S, C, CG, eps, s1, s2, pivot, BG)
    slope = _slopes(SLOPE, STRIDE, leak, c, live)
    for block in range(SPAN):
        at, inside = _tile(n, block * BS + tl.arange(0, BS), c, live, S, C, LAST)
        _store_output(X, Y, at, inside, scale, bias, mean, slope, ACT)


# Backward.


@triton.jit
def _gradient_sums(
    X,
    DY,
    n,
    c,
    live,
    S,
    C,
    first,
    count,
    scale,
    bias,
    mean,
    slope,
    ACT: tl.constexpr,
    LEARNT: tl.constexpr,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BC: tl.constexpr,
):
    """The sums of dz, of dz (x - mean) and of the slope's gradient over `count` tiles."""
    s1, s2 = tl.zeros([BS, BC], tl.float32), tl.zeros([BS, BC], tl.float32)
    s3 = tl.zeros([BS, BC], tl.float32)
    for block in range(count):
        at, inside = _tile(n, (first + block) * BS + tl.arange(0, BS), c, live, S, C, LAST)
        centred = tl.load(X + at, inside, 0.0).to(tl.float32) - mean[None, :]
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        z = centred * scale[None, :] + bias[None, :]
        dz = _before_activation(dy, z, slope, ACT)
        s1 += dz
        s2 += dz * centred
        if LEARNT:
            s3 += dy * tl.minimum(z, 0.0)
    return tl.sum(s1, 0), tl.sum(s2, 0), tl.sum(s3, 0)


@triton.jit
def _store_gradients(GRAD, STAT, n, c, live, S, C, CG, scale, s1, s2, s3, BG: tl.constexpr):
    """Join the sums of one group's channels."""
    rstd = tl.load(_row(STAT, n, 3, c, C, 4), live, 0.0)
    p = -rstd * rstd * tl.sum(scale * s2) / S / CG
    q = tl.zeros([BG], tl.float32) - tl.sum(scale * s1) / S / CG
    tl.store(_row(GRAD, n, 0, c, C, 5), s1, live)
    tl.store(_row(GRAD, n, 1, c, C, 5), s2 * rstd, live)
    tl.store(_row(GRAD, n, 2, c, C, 5), s3, live)
    tl.store(_row(GRAD, n, 3, c, C, 5), p, live)
    tl.store(_row(GRAD, n, 4, c, C, 5), q, live)
    return p, q


@triton.jit
def _store_dx(X, DY, DX, at, inside, scale, bias, mean, slope, p, q, ACT: tl.constexpr):
    centred = tl.load(X + at, inside, 0.0).to(tl.float32) - mean[None, :]
    dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
    dz = _before_activation(dy, centred * scale[None, :] + bias[None, :], slope, ACT)
    tl.store(DX + at, scale[None, :] * dz + p[None, :] * centred + q[None, :], inside)


@kernel
def backward_sums(
    X,
    DY,
    STAT,
    PART,
    SLOPE,
    STRIDE,
    leak,
    ACT: tl.constexpr,
    S,
    C,
    SPAN,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BC: tl.constexpr,
    LEARNT: tl.constexpr,
):
    n, c = tl.program_id(2), tl.program_id(1) * BC + tl.arange(0, BC)
    first, live = tl.program_id(0) * SPAN, c < C
    scale, bias, mean = _statistics(STAT, n, c, live, C)
    slope = _slopes(SLOPE, STRIDE, leak, c, live)
    s1, s2, s3 = _gradient_sums(
        X, DY, n, c, live, S, C, first, SPAN, scale, bias, mean, slope, ACT, LEARNT, LAST, BS, BC
    )
    _store_part(PART, n, c, live, C, s1, s2, s3)


@kernel
def backward_finish(PART, STAT, GRAD, S, C, CG, SPLITS, BK: tl.constexpr, BG: tl.constexpr):
    n, c, live = tl.program_id(1), tl.program_id(0) * CG + tl.arange(0, BG), tl.arange(0, BG) < CG
    s1, s2, s3 = _add_parts(PART, n, c, live, C, SPLITS, BK, BG)
    scale = tl.load(_row(STAT, n, 0, c, C, 4), live, 0.0)
    _store_gradients(GRAD, STAT, n, c, live, S, C, CG, scale, s1, s2, s3, BG)


@kernel
def backward_apply(
    X,
    DY,
    DX,
    STAT,
    GRAD,
    SLOPE,
    STRIDE,
    leak,
    ACT: tl.constexpr,
    S,
    C,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BC: tl.constexpr,
):
    n, c = tl.program_id(2), tl.program_id(1) * BC + tl.arange(0, BC)
    at, inside = _tile(n, tl.program_id(0) * BS + tl.arange(0, BS), c, c < C, S, C, LAST)
    scale, bias, mean = _statistics(STAT, n, c, c < C, C)
    slope = _slopes(SLOPE, STRIDE, leak, c, c < C)
    p = tl.load(_row(GRAD, n, 3, c, C, 5), c < C, 0.0)
    q = tl.load(_row(GRAD, n, 4, c, C, 5), c < C, 0.0)
    _store_dx(X, DY, DX, at, inside, scale, bias, mean, slope, p, q, ACT)


@kernel
def backward_whole(
    X,
    DY,
    DX,
    STAT,
    GRAD,
    SLOPE,
    STRIDE,
    leak,
    ACT: tl.constexpr,
    S,
    C,
    CG,
    SPAN,
    LAST: tl.constexpr,
    BS: tl.constexpr,
    BG: tl.constexpr,
    LEARNT: tl.constexpr,
):
    """The three kernels above in one, with a program for each sample's group."""
    n, c, live = tl.program_id(1), tl.program_id(0) * CG + tl.arange(0, BG), tl.arange(0, BG) < CG
    scale, bias, mean = _statistics(STAT, n, c, live, C)
    slope = _slopes(SLOPE, STRIDE, leak, c, live)
    s1, s2, s3 = _gradient_sums(
        X, DY, n, c, live, S, C, 0, SPAN, scale, bias, mean, slope, ACT, LEARNT, LAST, BS, BG
    )
    p, q = _store_gradients(GRAD, STAT, n, c, live, S, C, CG, scale, s1, s2, s3, BG)
    for block in range(SPAN):
        at, inside = _tile(n, block * BS + tl.arange(0, BS), c, live, S, C, LAST)
        _store_dx(X, DY, DX, at, inside, scale, bias, mean, slope, p, q, ACT)
