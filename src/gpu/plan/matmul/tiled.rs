//! Many tokens: pairs are grouped by expert on the device, then multiplied in tiles.
//!
//! No count is read back: a grid covers the most tiles that any ids could give. Tokens go in
//! chunks that reuse the same scratch buffers.

use candle_core::{DType, Result, bail};

use super::grouping::{GROUPING_BYTES, chunks, group_pairs};
use super::mlps;
use super::operands::{
    DeviceIdentity, DeviceRoute, Gate, Product, Route, Sink, Source, TileArgs, matrix_bindings,
};
use super::prepare::{Prepared, TileEncoding, prepared_bytes};
use super::tiles::Tiles;
use crate::gpu::plan::args::{DeviceRows, device_struct, dtype_code};
use crate::gpu::plan::{Args, Binding, Buffer, Kernel, Launch, Plan, Target, WARP};
use crate::gpu::sources::TILES;
use crate::spec::{ExpertsSpec, Mlp, MulMatIdSpec};

const FLOAT: usize = size_of::<f32>();

device_struct! {
    struct SumArgs {
        route: DeviceRoute,
        identity: DeviceIdentity,
        logits: DeviceRows,
        shared_offset: u64,
        stride: u64,
        has_shared: u32,
        width: u32,
        out_dtype: u32,
        unused: u32,
    }
}

pub(super) fn mul_mat_id(
    plan: &mut Plan,
    spec: &MulMatIdSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let (route, m) = (Route::of_product(spec), &spec.weights);
    let kind = Tiles::for_product(spec, target);
    let token_bytes =
        spec.inputs.min(spec.slots) * prepared_bytes(m, target) + spec.slots * GROUPING_BYTES;
    for (first_token, tokens) in chunks(route, token_bytes, target)? {
        let offset = first_token * spec.slots * m.n;
        let sink = Sink { buffer: out, dtype: spec.out_dtype, offset, stride: m.n };
        let xs = Source::operand(&spec.xs, first_token, spec.inputs);
        let route = Route { first_token, tokens, ..route };
        Chunk::new(plan, target).multiply(kind, Product::linear(m), route, &xs, sink)?;
    }
    Ok(())
}

pub(super) fn experts(
    plan: &mut Plan,
    spec: &ExpertsSpec,
    out: Buffer,
    target: &Target,
) -> Result<()> {
    let (routes, width) = (Route::of_experts(spec), spec.routed.down.n);
    let stride = width.next_multiple_of(4);
    let token_bytes = mlps(spec).fold(0usize, |bytes, (mlp, slots)| {
        let input: usize =
            mlp.gate.iter().chain([&mlp.up]).map(|m| prepared_bytes(m, target)).sum();
        let hidden = mlp.up.n.next_multiple_of(8) * FLOAT + prepared_bytes(&mlp.down, target);
        let pair = hidden + stride * FLOAT + 3 * GROUPING_BYTES;
        bytes.saturating_add(slots.saturating_mul(pair)).saturating_add(input)
    });
    if isize::try_from(token_bytes).is_err() {
        bail!("the call is too large for this GPU: one token's scratch memory overflows")
    }
    for (first_token, tokens) in chunks(routes[0], token_bytes, target)? {
        let [inward, outward] = routes.map(|route| Route { first_token, tokens, ..route });
        let xs = Source::operand(&spec.xs, first_token, 1);
        let mut chunk = Chunk::new(plan, target);
        let rows = tokens * mlps(spec).map(|(_, slots)| slots).sum::<usize>();
        let buffer = chunk.scratch(rows * stride * FLOAT);
        let routed = Sink { buffer, dtype: DType::F32, offset: 0, stride };
        let shared = Sink { offset: inward.pairs() * stride, ..routed };
        chunk.mlp(&spec.routed, inward, &xs, routed)?;
        if let Some(expert) = &spec.shared {
            chunk.mlp(&expert.mlp, inward.shared(), &xs, shared)?;
        }
        plan.push(sum_slots(spec, outward, shared, out, target)?);
    }
    Ok(())
}

/// The weighted sum of the routed products, which start `shared`'s buffer, and the shared ones.
fn sum_slots(
    spec: &ExpertsSpec,
    route: Route,
    shared: Sink,
    out: Buffer,
    target: &Target,
) -> Result<Launch> {
    let logits = spec.shared.as_ref().and_then(|shared| shared.logits.as_ref());
    let width = spec.routed.down.n;
    let vectors = width.div_ceil(4);
    let threads = vectors.next_multiple_of(WARP as usize).min(target.threads(256));
    Ok(Launch {
        kernel: Kernel::new(&TILES, "all", "sum_slots"),
        grid: [route.tokens, vectors.div_ceil(threads), 1],
        threads: threads as u32,
        shared_bytes: 0,
        args: Args::new(&SumArgs {
            route: route.for_device()?,
            identity: DeviceIdentity::new(spec, route)?,
            logits: DeviceRows::optional(logits)?,
            shared_offset: shared.offset as u64,
            stride: shared.stride as u64,
            has_shared: spec.shared.is_some().into(),
            width: width as u32,
            out_dtype: dtype_code(spec.xs.dtype),
            unused: 0,
        }),
        bindings: vec![
            Binding::Read(shared.buffer),
            Binding::optional(route.ids),
            Binding::optional(route.weights),
            Binding::optional(logits),
            Binding::rows(&spec.xs),
            Binding::Write(out),
        ],
    })
}

/// Plans one run of tokens. Its products share groupings and prepared inputs where they can.
struct Chunk<'a> {
    plan: &'a mut Plan,
    target: &'a Target,
    scratch_taken: usize,
    /// By tile height.
    groupings: Vec<(usize, Buffer)>,
    prepared: Vec<(Source, TileEncoding, Prepared)>,
}

impl<'a> Chunk<'a> {
    fn new(plan: &'a mut Plan, target: &'a Target) -> Self {
        Self { plan, target, scratch_taken: 0, groupings: Vec::new(), prepared: Vec::new() }
    }

    /// The next of the buffers that all chunks share.
    fn scratch(&mut self, bytes: usize) -> Buffer {
        let index = self.scratch_taken;
        self.scratch_taken += 1;
        let Some(size) = self.plan.scratch.get_mut(index) else { return self.plan.scratch(bytes) };
        *size = bytes.max(*size);
        Buffer::Scratch(index)
    }

    fn mlp(&mut self, mlp: &Mlp, route: Route, xs: &Source, out: Sink) -> Result<()> {
        let target = self.target;
        let tiles = |m| Tiles::for_matrices(m, target);
        let own_launch = mlp.gate.as_ref().filter(|gate| tiles(gate) != tiles(&mlp.up));
        // If down would round its input to BF16, the first pass may as well.
        let rounds = own_launch.is_none()
            && TileEncoding::for_tiles(tiles(&mlp.down)) == Some(TileEncoding::Half(DType::BF16));
        let dtype = if rounds { DType::BF16 } else { DType::F32 };
        let stride = mlp.up.n.next_multiple_of(8);
        let buffer = self.scratch(route.pairs() * stride * dtype.size_in_bytes());
        let hidden = Sink { buffer, dtype, offset: 0, stride };

        let mut product = Product::hidden(mlp);
        if let Some(gate) = own_launch {
            self.multiply(tiles(gate), Product::linear(gate), route, xs, hidden)?;
            product.gate = Gate::InOutput;
        }
        self.multiply(tiles(&mlp.up), product, route, xs, hidden)?;
        let hidden = hidden.source(route.tokens, route.slots);
        let route = Route { weights: None, ..route };
        self.multiply(tiles(&mlp.down), Product::linear(&mlp.down), route, &hidden, out)
    }

    fn multiply(
        &mut self,
        kind: Tiles,
        product: Product,
        route: Route,
        xs: &Source,
        out: Sink,
    ) -> Result<()> {
        let (pairs, parts) = (route.pairs(), product.parts());
        if pairs == 0 || product.matrices.n == 0 {
            return Ok(());
        }

        let height = kind.height(pairs, route.experts, self.target);
        let (groups, tiles) = self.group(route, kind, height)?;
        let xs = self.prepare(xs, route, kind, product.matrices.k)?;
        let pass = product.pass(out, kind.width() / parts.iter().flatten().count());

        let mut bindings = vec![
            Binding::Read(groups),
            Binding::Read(xs.source.buffer),
            Binding::optional(route.weights),
        ];
        bindings.extend(parts.into_iter().flat_map(matrix_bindings));
        bindings.push(Binding::Write(out.buffer));
        let args = TileArgs {
            pass,
            route: route.for_device()?,
            xs: xs.source.inputs()?,
            factor_offset: xs.factor_offset.unwrap_or(0) as u64,
            pairs: pairs as u32,
            height: height as u32,
            tiles: tiles as u32,
            has_factors: xs.factor_offset.is_some().into(),
        };
        let launch = kind.launch(args, tiles * pass.row_blocks as usize, self.target);
        self.plan.push(Launch { bindings, ..launch });
        Ok(())
    }

    /// The table of tiles of `height` pairs, and its length. A chunk has only one set of ids.
    fn group(&mut self, route: Route, kind: Tiles, height: usize) -> Result<(Buffer, usize)> {
        let pairs = route.pairs();
        let Some(ids) = route.ids else { return Ok((Buffer::Absent, pairs.div_ceil(height))) };
        let tiles = pairs / height + route.experts + 1;
        if let Some(&(_, groups)) = self.groupings.iter().find(|grouping| grouping.0 == height) {
            return Ok((groups, tiles));
        }
        let groups = self.scratch((4 * tiles + pairs) * size_of::<u32>());
        self.plan.push(group_pairs(
            route,
            ids,
            (height, tiles),
            matches!(kind, Tiles::Wgmma(_)),
            groups,
            self.target,
        )?);
        self.groupings.push((height, groups));
        Ok((groups, tiles))
    }

    /// `xs` in the encoding that `kind` reads. A row is converted once, however many slots take it.
    fn prepare(&mut self, xs: &Source, route: Route, kind: Tiles, k: usize) -> Result<Prepared> {
        let ready = |encoding: &TileEncoding| {
            *encoding == TileEncoding::Half(xs.rows.dtype) && xs.rows.is_aligned(16)
        };
        let Some(encoding) = TileEncoding::for_tiles(kind).filter(|encoding| !ready(encoding))
        else {
            return Ok(Prepared { source: xs.clone(), factor_offset: None });
        };
        if let Some(done) = self.prepared.iter().find(|done| done.0 == *xs && done.1 == encoding) {
            return Ok(done.2.clone());
        }
        let (launch, prepared) = encoding.prepare(xs, route, k, |bytes| self.scratch(bytes))?;
        self.plan.push(launch);
        self.prepared.push((xs.clone(), encoding, prepared.clone()));
        Ok(prepared)
    }
}
