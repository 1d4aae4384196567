// The softmax kernels. Several threads share a row, and take its vectors in turn.
//
// `softmax_warp` and `softmax_block` hold a row in registers, and `softmax_cluster` in those of
// several blocks. `softmax_sweep` passes over a longer one twice, the second time from shared
// memory as far as that reaches. `softmax_partial` and `softmax_finish` are those two passes as
// launches of their own, with several blocks to a row.

// Vectors that a thread has in registers at once: where a warp holds a row, where a block does, and
// in a sweep. More would spill.
enum : u32 {
    WARP_HELD = 4,
    BLOCK_HELD = sizeof(Element) == 4 ? 8 : 4,
    SWEPT = sizeof(Element) == 2 ? 3 : 4
};

struct RowThreads {
    u64 row;
    bool live;  // threads past the last row only keep the barriers and shuffles company
    u32 member;
    u32 lanes;  // members in each warp
};

// Rows along an outer dimension lie side by side, so each lane of a warp takes another row.
FN RowThreads find_row_threads(CONSTANT SoftmaxArgs& args, Thread t) {
    RowThreads threads = {t.block_x, true, t.index, WARP};
    if (args.flags & FLAG_COLUMNS) {
        threads.row = (u64)t.block_x * WARP + t.lane, threads.member = t.warp, threads.lanes = 1;
    } else if (args.row_threads <= WARP) {
        threads.row = (u64)t.block_x * (t.threads / args.row_threads) + t.index / args.row_threads;
        threads.member = t.index & (args.row_threads - 1), threads.lanes = args.row_threads;
    }
    threads.live = threads.row < args.rows;
    threads.row = lesser(threads.row, args.rows - 1);
    return threads;
}

template <bool IS_MAX> FN Real combine(Real a, Real b) { return IS_MAX ? real_max(a, b) : a + b; }

template <bool IS_MAX> FN Real across_lanes(Real value, u32 lanes) {
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) {
        if (mask < lanes) value = combine<IS_MAX>(value, shuffle_xor(value, mask));
    }
    return value;
}

// The largest of some logits, and the sum of their weights against it.
struct alignas(2 * sizeof(Real)) MaxAndSum {
    Real top, sum;
};

// The maximum and the sum of a row and its sink, from `count` partial ones that the row's lanes in
// one warp share out.
template <class Partials>
FN MaxAndSum join_partials(Partials partials, u32 count, u32 lane, u32 lanes, Real sink) {
    MaxAndSum all = {sink, 0};
    NO_UNROLL for (u32 i = lane; i < count; i += WARP) all.top = real_max(all.top, partials[i].top);
    all.top = across_lanes<true>(all.top, lanes);
    NO_UNROLL for (u32 i = lane; i < count; i += WARP) {
        all.sum += partials[i].sum * weight(partials[i].top, all.top);
    }
    all.sum = across_lanes<false>(all.sum, lanes) + weight(sink, all.top);
    return all;
}

enum : u32 { IN_WARP, IN_BLOCK, IN_CLUSTER };

// The row's, from that of each warp's members. They meet at the start of shared memory, once
// in a kernel.
template <u32 REACH>
FN MaxAndSum join_warps(CONSTANT SoftmaxArgs& args, Thread t, RowThreads threads, MaxAndSum own,
                        Real sink) {
    if (REACH == IN_WARP) {
        own.sum += weight(sink, own.top);
        return own;
    }
    SHARED MaxAndSum* partials = (SHARED MaxAndSum*)t.shared;
#if HAS_CLUSTERS
    if (REACH == IN_CLUSTER) {
        cluster_entered();
        if (t.lane < args.parts) {
            store_in_block(t.lane, partials + t.block_y * t.warps + t.warp, own.top, own.sum);
        }
        cluster_barrier();
        return join_partials(partials, args.parts * t.warps, t.lane, WARP, sink);
    }
#endif
    if (threads.lanes == 1) partials[t.index] = own;
    else if (t.lane == 0) partials[t.warp] = own;
    block_barrier();
    return join_partials(partials, threads.lanes == 1 ? t.threads : t.warps, t.lane, threads.lanes,
                         sink);
}

// The same from each thread's own.
FN MaxAndSum join_threads(CONSTANT SoftmaxArgs& args, Thread t, RowThreads threads, MaxAndSum own,
                          Real sink) {
    const Real top = across_lanes<true>(own.top, threads.lanes);
    const MaxAndSum warp = {top,
                            across_lanes<false>(own.sum * weight(own.top, top), threads.lanes)};
    return join_warps<IN_BLOCK>(args, t, threads, warp, sink);
}

// Weights are first taken against the warp's maximum, so that a row's threads meet only once.
//
// A `BARE` softmax has no option but the logarithm, the policy and a positive scale, and rows of
// whole, aligned vectors. It sums in the same order, in fewer registers.
template <u32 REACH, u32 HELD, bool BARE>
FN void softmax_held(CONSTANT SoftmaxArgs& args, Thread t, const DEVICE u8* xs,
                     const DEVICE u8* mask, const DEVICE u8* slopes, const DEVICE u8* sinks,
                     DEVICE u8* out) {
#if HAS_CLUSTERS
    if (REACH == IN_CLUSTER) enter_cluster();
#endif
    const RowThreads threads = find_row_threads(args, t);
    Row row = {(const DEVICE Element*)xs + row_start(args.xs, threads.row)};
    if (!BARE) row = open_row(args, threads.row, xs, mask, slopes);
    const u32 part = t.block_y * (u32)args.part_len, start = part + threads.member * VECTOR,
              stride = args.row_threads * VECTOR;
    const u32 end = threads.live ? lesser(part + (u32)args.part_len, (u32)args.len) : 0;

    uint4 vectors[HELD];
    UNROLL for (u32 v = 0; v < HELD; v++) {
        const u32 first = start + v * stride;
        vectors[v] = first >= end ? make_uint4(0, 0, 0, 0)
                     : BARE       ? load16((const DEVICE u8*)(row.xs + first))
                                  : read_vector(args, row, first);
    }
    Real values[HELD][VECTOR];
    MaxAndSum own = {BARE ? (Real)-infinity() : sink_of(args, sinks, threads.row), 0};
    const Real sink = own.top;
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= end) continue;
        to_logits<BARE>(args, row, start + v * stride, vectors[v], values[v]);
        UNROLL for (u32 i = 0; i < VECTOR; i++) own.top = real_max(own.top, values[v][i]);
    }
    own.top = across_lanes<true>(own.top, threads.lanes);

    const bool is_log = args.flags & FLAG_LOG;
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= end) continue;
        UNROLL for (u32 i = 0; i < VECTOR; i++) {
            const Real share = weight(values[v][i], own.top);
            own.sum += share;
            values[v][i] = is_log ? values[v][i] : share;
        }
    }
    own.sum = across_lanes<false>(own.sum, threads.lanes);
    const MaxAndSum all = join_warps<REACH>(args, t, threads, own, sink);
    const Real last = normaliser(args, all.top, all.sum);
    const Real shift = is_log ? all.top : 0, factor = is_log ? 1 : last * weight(own.top, all.top),
               term = is_log ? last : 0;

    DEVICE Element* results = (DEVICE Element*)out + row_start(args.out, threads.row);
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= end) continue;
        UNROLL for (u32 i = 0; i < VECTOR; i++) {
            values[v][i] = (values[v][i] - shift) * factor + term;
        }
        if (BARE) store16((DEVICE u8*)(results + start + v * stride), pack(values[v]));
        else write_vector(args, results, start + v * stride, values[v]);
    }
}

// One thread's entries in its block's part of a row. A stashed vector is read back by its writer.
struct Sweep {
    u64 start, end, stride;
    SHARED uint4* stash;
    u32 apart;  // from one of the row's stashed vectors to the next
};

FN Sweep open_sweep(CONSTANT SoftmaxArgs& args, Thread t, RowThreads threads) {
    const u64 part = t.block_y * args.part_len,
              end = threads.live ? lesser(part + args.part_len, args.len) : 0;
    // The stash follows the partial sums. Rows that lie side by side are interleaved in it.
    const bool columns = threads.lanes == 1;
    SHARED uint4* stash =
        (SHARED uint4*)((SHARED MaxAndSum*)t.shared + (columns ? t.threads : (u32)WARP)) +
        (columns ? t.lane : 0);
    const Sweep sweep = {part + threads.member * VECTOR, end, args.row_threads * VECTOR, stash,
                         columns ? (u32)WARP : 1u};
    return sweep;
}

FN MaxAndSum weigh_sweep(CONSTANT SoftmaxArgs& args, Row row, Sweep sweep) {
    MaxAndSum total = {-infinity(), 0};
    for (u64 step = sweep.start; step < sweep.end; step += SWEPT * sweep.stride) {
        uint4 vectors[SWEPT];
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            vectors[v] = first < sweep.end ? read_vector(args, row, first) : make_uint4(0, 0, 0, 0);
        }
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) continue;
            if (first / VECTOR < args.stashed) {
                sweep.stash[u32(first / VECTOR) * sweep.apart] = vectors[v];
            }
            Real logits[VECTOR], top = total.top, sum = 0;
            to_logits<false>(args, row, first, vectors[v], logits);
            UNROLL for (u32 i = 0; i < VECTOR; i++) top = real_max(top, logits[i]);
            UNROLL for (u32 i = 0; i < VECTOR; i++) sum += weight(logits[i], top);
            total.sum = total.sum * weight(total.top, top) + sum;
            total.top = top;
        }
    }
    return total;
}

FN void write_sweep(CONSTANT SoftmaxArgs& args, Row row, Sweep sweep, MaxAndSum total,
                    DEVICE Element* results) {
    const Real last = normaliser(args, total.top, total.sum);
    for (u64 step = sweep.start; step < sweep.end; step += SWEPT * sweep.stride) {
        uint4 vectors[SWEPT];
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) vectors[v] = make_uint4(0, 0, 0, 0);
            else if (first / VECTOR < args.stashed) {
                vectors[v] = sweep.stash[u32(first / VECTOR) * sweep.apart];
            } else vectors[v] = read_vector(args, row, first);
        }
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) continue;
            Real values[VECTOR];
            to_logits<false>(args, row, first, vectors[v], values);
            UNROLL for (u32 i = 0; i < VECTOR; i++) {
                values[i] = args.flags & FLAG_LOG ? values[i] - total.top + last
                                                  : weight(values[i], total.top) * last;
            }
            write_vector(args, results, first, values);
        }
    }
}

// Metal lets no parameter share a buffer that another writes, so a call in place reads through
// `out`. A thread writes only entries that it alone reads.
FN const DEVICE u8* input_of(CONSTANT SoftmaxArgs& args, const DEVICE u8* xs,
                             const DEVICE u8* out) {
    return args.flags & FLAG_IN_PLACE ? out : xs;
}

#define SOFTMAX_INPUTS IN(1, u8, xs), IN(2, u8, mask), IN(3, u8, slopes), IN(4, u8, sinks)

#define HELD_KERNEL(name, threads, blocks, REACH, HELD, BARE)                                     \
    KERNEL(name, threads, blocks, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out)) {                 \
        softmax_held<REACH, HELD, BARE>(args, THIS_THREAD, input_of(args, xs, out), mask, slopes, \
                                        sinks, out);                                              \
    }

HELD_KERNEL(softmax_warp, 128, sizeof(Real) == 4 ? 6 : 4, IN_WARP, WARP_HELD, false)
HELD_KERNEL(softmax_warp_bare, 128, 8, IN_WARP, WARP_HELD, true)
HELD_KERNEL(softmax_block, 512, 1, IN_BLOCK, BLOCK_HELD, false)
HELD_KERNEL(softmax_block_bare, 512, 2, IN_BLOCK, BLOCK_HELD, true)
#if HAS_CLUSTERS && !VARIANT_f64
// A cluster lies along the grid's y.
HELD_KERNEL(softmax_cluster, 512, 1, IN_CLUSTER, BLOCK_HELD, false)
HELD_KERNEL(softmax_cluster_bare, 512, 2, IN_CLUSTER, BLOCK_HELD, true)
#endif

// F64 takes twice the registers, so its blocks are half the size.
#define MOST_THREADS (4096 / sizeof(Real))

KERNEL(softmax_sweep, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out)) {
    const Thread t = THIS_THREAD;
    const RowThreads threads = find_row_threads(args, t);
    const Row row = open_row(args, threads.row, input_of(args, xs, out), mask, slopes);
    const Sweep sweep = open_sweep(args, t, threads);
    const MaxAndSum own = weigh_sweep(args, row, sweep);
    const MaxAndSum total = join_threads(args, t, threads, own, sink_of(args, sinks, threads.row));
    write_sweep(args, row, sweep, total, (DEVICE Element*)out + row_start(args.out, threads.row));
}

// `partials` holds a maximum and a sum for each part of each row.
KERNEL(softmax_partial, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, Real, partials)) {
    const Thread t = THIS_THREAD;
    const RowThreads threads = find_row_threads(args, t);
    const MaxAndSum own = weigh_sweep(args, open_row(args, threads.row, xs, mask, slopes),
                                      open_sweep(args, t, threads));
    const MaxAndSum total = join_threads(args, t, threads, own, -infinity());
    if (threads.live && threads.member == 0) {
        DEVICE Real* part = partials + (threads.row * args.parts + t.block_y) * 2;
        part[0] = total.top, part[1] = total.sum;
    }
}

KERNEL(softmax_finish, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out),
       IN(6, Real, partials)) {
    const Thread t = THIS_THREAD;
    const RowThreads threads = find_row_threads(args, t);
    const DEVICE Real* parts = partials + threads.row * args.parts * 2;
    MaxAndSum own = {-infinity(), 0};
    for (u32 part = threads.member; part < args.parts; part += args.row_threads) {
        own.top = real_max(own.top, parts[2 * part]);
    }
    for (u32 part = threads.member; part < args.parts; part += args.row_threads) {
        own.sum += parts[2 * part + 1] * weight(parts[2 * part], own.top);
    }
    const MaxAndSum total = join_threads(args, t, threads, own, sink_of(args, sinks, threads.row));
    write_sweep(args, open_row(args, threads.row, input_of(args, xs, out), mask, slopes),
                open_sweep(args, t, threads), total,
                (DEVICE Element*)out + row_start(args.out, threads.row));
}
