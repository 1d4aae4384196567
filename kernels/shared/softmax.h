// The softmax kernels. A team of threads shares a row, and its members take the vectors in turn.
//
// `softmax_warp` and `softmax_block` hold a row in registers. `softmax_sweep` passes over a longer
// one twice, the second time from shared memory as far as that reaches. `softmax_partial` and
// `softmax_finish` are those two passes as launches of their own, with several blocks to a row.

// Vectors that a thread has in registers at once.
enum : u32 { HELD = 4 };
// The same in a sweep, where four vectors of 16-bit entries would spill.
enum : u32 { SWEPT = sizeof(Element) == 2 ? 3 : 4 };

struct Team {
    u64 row;
    bool live;  // teams past the last row only keep the barriers and shuffles company
    u32 member;
    u32 lanes;  // members in each warp
};

// Rows along an outer dimension lie side by side, so each lane of a warp takes another row.
FN Team join_team(CONSTANT SoftmaxArgs& args, Thread t) {
    Team team = {t.block_x, true, t.index, WARP};
    if (args.flags & FLAG_COLUMNS) {
        team.row = (u64)t.block_x * WARP + t.lane, team.member = t.warp, team.lanes = 1;
    } else if (args.team <= WARP) {
        team.row = (u64)t.block_x * (t.threads / args.team) + t.index / args.team;
        team.member = t.index & (args.team - 1), team.lanes = args.team;
    }
    team.live = team.row < args.rows;
    team.row = lesser(team.row, args.rows - 1);
    return team;
}

template <bool IS_MAX> FN Real combine(Real a, Real b) { return IS_MAX ? real_max(a, b) : a + b; }

template <bool IS_MAX> FN Real across_lanes(Real value, u32 lanes) {
    UNROLL for (u32 mask = 1; mask < WARP; mask *= 2) {
        if (mask < lanes) value = combine<IS_MAX>(value, shuffle_xor(value, mask));
    }
    return value;
}

// The maximum or the sum over a team, the same in each member. Each may be taken once in a kernel:
// the two have their own slots at the start of shared memory, one for each warp and row.
template <bool IS_MAX, bool WHOLE_BLOCK> FN Real across_team(Thread t, Team team, Real value) {
    value = across_lanes<IS_MAX>(value, team.lanes);
    if (!WHOLE_BLOCK) return value;
    if (team.lanes == 1) {
        SHARED Real* slots = (SHARED Real*)t.shared + (IS_MAX ? 0 : t.threads);
        slots[t.index] = value;
        block_barrier();
        value = slots[t.lane];
        for (u32 warp = 1; warp < t.warps; warp++) value = combine<IS_MAX>(value, slots[warp * WARP + t.lane]);
        return value;
    }
    SHARED Real* slots = (SHARED Real*)t.shared + (IS_MAX ? 0 : (u32)WARP);
    if (t.lane == 0) slots[t.warp] = value;
    block_barrier();
    return across_lanes<IS_MAX>(t.lane < t.warps ? slots[t.lane] : IS_MAX ? (Real)-infinity() : (Real)0, WARP);
}

template <bool WHOLE_BLOCK>
FN void softmax_held(CONSTANT SoftmaxArgs& args, Thread t, const DEVICE u8* xs, const DEVICE u8* mask,
                     const DEVICE u8* slopes, const DEVICE u8* sinks, DEVICE u8* out) {
    const Team team = join_team(args, t);
    const Row row = open_row(args, team.row, xs, mask, slopes);
    const u32 len = team.live ? (u32)args.len : 0, start = team.member * VECTOR, stride = args.team * VECTOR;

    uint4 vectors[HELD];
    UNROLL for (u32 v = 0; v < HELD; v++) {
        vectors[v] = start + v * stride < len ? read_vector(args, row, start + v * stride) : make_uint4(0, 0, 0, 0);
    }
    Real values[HELD][VECTOR], top = -infinity();
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= len) continue;
        to_logits(args, row, start + v * stride, vectors[v], values[v]);
        UNROLL for (u32 i = 0; i < VECTOR; i++) top = real_max(top, values[v][i]);
    }
    const Real sink = sink_of(args, sinks, team.row);
    top = across_team<true, WHOLE_BLOCK>(t, team, real_max(top, sink));

    const bool is_log = args.flags & FLAG_LOG;
    Real sum = 0;
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= len) continue;
        UNROLL for (u32 i = 0; i < VECTOR; i++) {
            const Real share = weight(values[v][i], top);
            sum += share;
            values[v][i] = is_log ? values[v][i] - top : share;
        }
    }
    const Real last = normaliser(args, top, across_team<false, WHOLE_BLOCK>(t, team, sum) + weight(sink, top));
    const Real factor = is_log ? 1 : last, term = is_log ? last : 0;

    DEVICE Element* results = (DEVICE Element*)out + row_start(args.out, team.row);
    UNROLL for (u32 v = 0; v < HELD; v++) {
        if (start + v * stride >= len) continue;
        UNROLL for (u32 i = 0; i < VECTOR; i++) values[v][i] = values[v][i] * factor + term;
        write_vector(args, results, start + v * stride, values[v]);
    }
}

// The largest of some logits, and the sum of their weights against it.
struct Mass {
    Real top, sum;
};

FN Mass team_mass(Thread t, Team team, Mass own, Real sink) {
    const Real top = across_team<true, true>(t, team, real_max(own.top, sink));
    const Mass all = {top, across_team<false, true>(t, team, own.sum * weight(own.top, top)) + weight(sink, top)};
    return all;
}

// One thread's entries in its block's part of a row. A stashed vector is read back by its writer.
struct Sweep {
    u64 start, end, stride;
    SHARED uint4* stash;
};

FN Sweep open_sweep(CONSTANT SoftmaxArgs& args, Thread t, Team team) {
    const u64 part = t.block_y * args.part_len, end = team.live ? lesser(part + args.part_len, args.len) : 0;
    const Sweep sweep = {part + team.member * VECTOR, end, args.team * VECTOR, (SHARED uint4*)(t.shared + 2 * WARP * sizeof(Real))};
    return sweep;
}

FN Mass weigh_sweep(CONSTANT SoftmaxArgs& args, Row row, Sweep sweep) {
    Mass mass = {-infinity(), 0};
    for (u64 step = sweep.start; step < sweep.end; step += SWEPT * sweep.stride) {
        uint4 vectors[SWEPT];
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            vectors[v] = first < sweep.end ? read_vector(args, row, first) : make_uint4(0, 0, 0, 0);
        }
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) continue;
            if (first / VECTOR < args.stashed) sweep.stash[first / VECTOR] = vectors[v];
            Real logits[VECTOR], top = mass.top, sum = 0;
            to_logits(args, row, first, vectors[v], logits);
            UNROLL for (u32 i = 0; i < VECTOR; i++) top = real_max(top, logits[i]);
            UNROLL for (u32 i = 0; i < VECTOR; i++) sum += weight(logits[i], top);
            mass.sum = mass.sum * weight(mass.top, top) + sum;
            mass.top = top;
        }
    }
    return mass;
}

FN void write_sweep(CONSTANT SoftmaxArgs& args, Row row, Sweep sweep, Mass mass, DEVICE Element* results) {
    const Real last = normaliser(args, mass.top, mass.sum);
    for (u64 step = sweep.start; step < sweep.end; step += SWEPT * sweep.stride) {
        uint4 vectors[SWEPT];
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) vectors[v] = make_uint4(0, 0, 0, 0);
            else if (first / VECTOR < args.stashed) vectors[v] = sweep.stash[first / VECTOR];
            else vectors[v] = read_vector(args, row, first);
        }
        UNROLL for (u32 v = 0; v < SWEPT; v++) {
            const u64 first = step + v * sweep.stride;
            if (first >= sweep.end) continue;
            Real values[VECTOR];
            to_logits(args, row, first, vectors[v], values);
            UNROLL for (u32 i = 0; i < VECTOR; i++) {
                values[i] = args.flags & FLAG_LOG ? values[i] - mass.top + last : weight(values[i], mass.top) * last;
            }
            write_vector(args, results, first, values);
        }
    }
}

// `out` may be the buffer of `xs`: a thread writes only entries that it alone reads.
#define SOFTMAX_INPUTS IN(1, u8, xs), IN(2, u8, mask), IN(3, u8, slopes), IN(4, u8, sinks)

KERNEL(softmax_warp, 128, sizeof(Real) == 4 ? 8 : 4, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out)) {
    softmax_held<false>(args, THIS_THREAD, xs, mask, slopes, sinks, out);
}

// F64 takes twice the registers, so its blocks are half the size.
#define MOST_THREADS (4096 / sizeof(Real))

KERNEL(softmax_block, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out)) {
    softmax_held<true>(args, THIS_THREAD, xs, mask, slopes, sinks, out);
}

KERNEL(softmax_sweep, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out)) {
    const Thread t = THIS_THREAD;
    const Team team = join_team(args, t);
    const Row row = open_row(args, team.row, xs, mask, slopes);
    const Sweep sweep = open_sweep(args, t, team);
    const Mass own = weigh_sweep(args, row, sweep);
    const Mass mass = team_mass(t, team, own, sink_of(args, sinks, team.row));
    write_sweep(args, row, sweep, mass, (DEVICE Element*)out + row_start(args.out, team.row));
}

// `masses` holds a top and a sum for each part of each row.
KERNEL(softmax_partial, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, Real, masses)) {
    const Thread t = THIS_THREAD;
    const Team team = join_team(args, t);
    const Mass own = weigh_sweep(args, open_row(args, team.row, xs, mask, slopes), open_sweep(args, t, team));
    const Mass mass = team_mass(t, team, own, -infinity());
    if (team.live && team.member == 0) {
        DEVICE Real* part = masses + (team.row * args.parts + t.block_y) * 2;
        part[0] = mass.top, part[1] = mass.sum;
    }
}

KERNEL(softmax_finish, MOST_THREADS, 1, SoftmaxArgs, SOFTMAX_INPUTS, OUT(5, u8, out), IN(6, Real, masses)) {
    const Thread t = THIS_THREAD;
    const Team team = join_team(args, t);
    const DEVICE Real* parts = masses + team.row * args.parts * 2;
    Mass own = {-infinity(), 0};
    for (u32 part = team.member; part < args.parts; part += args.team) own.top = real_max(own.top, parts[2 * part]);
    for (u32 part = team.member; part < args.parts; part += args.team) own.sum += parts[2 * part + 1] * weight(parts[2 * part], own.top);
    const Mass mass = team_mass(t, team, own, sink_of(args, sinks, team.row));
    write_sweep(args, open_row(args, team.row, xs, mask, slopes), open_sweep(args, t, team), mass,
                (DEVICE Element*)out + row_start(args.out, team.row));
}
