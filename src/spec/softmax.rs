//! A validated softmax.

use candle_core::{Layout, Result, Tensor, bail};

use super::{
    FLOAT_TYPES, Operands, Rows, check_dims, check_dtype, check_dtype_alone, check_finite,
};

/// What a softmax gives for a row with an included NaN or `+inf`, or with nothing included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum NonFinite {
    /// The whole row is NaN, as in PyTorch.
    #[default]
    Propagate,
    /// Included NaN and `+inf` entries share the row's mass equally; a row with nothing included
    /// gives zeros.
    Saturate,
}

/// What the builder collects, not yet checked.
#[derive(Clone, Debug, Default)]
pub(crate) struct SoftmaxOptions {
    pub log: bool,
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub mask: Option<Tensor>,
    pub valid_len: Option<usize>,
    pub non_finite: NonFinite,
    pub causal: bool,
    pub slopes: Option<Tensor>,
    pub sinks: Option<Tensor>,
}

/// The logit of an entry is `softcap(x * scale) + mask - slope * |position - index|`, rounded
/// after each step. A log-softmax has no options.
#[derive(Debug)]
pub(crate) struct SoftmaxSpec {
    pub log: bool,
    pub rows: usize,
    pub len: usize,
    /// The product of the dimensions after the softmax's.
    pub inner: usize,
    pub xs: Rows,
    /// Where results go: in `xs`'s buffer if `in_place`, else in a new one. Its `buffer` is unused.
    pub out: Rows,
    pub in_place: bool,
    pub scale: f64,
    pub softcap: Option<f64>,
    pub mask: Option<Rows>,
    pub valid_len: usize,
    pub non_finite: NonFinite,
    pub causal: bool,
    /// Row `r` is query `r % queries` of head `r / queries % heads`. Each is 1 when unused.
    pub queries: usize,
    pub heads: usize,
    /// One row of `heads` entries each.
    pub slopes: Option<Rows>,
    pub sinks: Option<Rows>,
}

impl SoftmaxSpec {
    /// `dim` is a dimension of `xs`.
    pub fn new(
        operands: &mut Operands,
        options: &SoftmaxOptions,
        xs: &Tensor,
        dim: usize,
        in_place: bool,
    ) -> Result<Self> {
        let (op, dims) = (operands.op, xs.dims());
        let (rank, len) = (dims.len(), dims[dim]);
        check_dtype_alone(op, "xs", xs, FLOAT_TYPES)?;
        let rows = operands.rows_along("xs", xs, dim)?;

        let scale = options.scale.unwrap_or(1.0);
        check_finite(op, "scale", scale)?;
        if let Some(cap) = options.softcap.filter(|&cap| cap < 0.0 || !(cap as f32).is_normal()) {
            bail!("{op}: expected a positive, finite softcap, got {cap:e}")
        }
        let valid_len = options.valid_len.unwrap_or(len);
        if valid_len > len {
            bail!("{op}: expected a valid_len of at most the row length {len}, got {valid_len}")
        }

        let per_head = options.slopes.is_some() || options.sinks.is_some();
        let needed_rank = if per_head { 3 } else { 2 * usize::from(options.causal) };
        if needed_rank > 0 && (rank < needed_rank || dim != rank - 1) {
            bail!(
                "{op}: causal, alibi and sinks expect the last dimension of \
                 [.., heads, queries, keys], got dimension {dim} of {dims:?}"
            )
        }
        let queries = if needed_rank > 0 { dims[rank - 2] } else { 1 };
        let heads = if per_head { dims[rank - 3] } else { 1 };
        let mut head_values = |what: &str, values: &Option<Tensor>| {
            if let Some(values) = values {
                check_dtype(op, what, values, FLOAT_TYPES)?;
                check_dims(op, what, values, &[heads])?;
            }
            operands.optional_rows(what, values.as_ref())
        };
        let slopes = head_values("alibi slopes", &options.slopes)?;
        let sinks = head_values("sinks", &options.sinks)?;

        let mask = options.mask.as_ref().map(|mask| {
            check_dtype(op, "mask", mask, FLOAT_TYPES)?;
            let Ok(mask) = mask.broadcast_as(dims) else {
                bail!("{op}: expected a mask that broadcasts to {dims:?}, got {:?}", mask.dims())
            };
            operands.rows_along("mask", &mask, dim)
        });
        let mask = mask.transpose()?;

        let out = if in_place {
            if overlaps(xs.layout()) {
                let strides = xs.stride();
                bail!(
                    "{op}: cannot write in place: the elements of {dims:?} with strides {strides:?} overlap"
                )
            }
            for (what, other) in [("mask", &mask), ("alibi slopes", &slopes), ("sinks", &sinks)] {
                if other.as_ref().is_some_and(|other| other.buffer == rows.buffer) {
                    bail!("{op}: cannot write in place: xs shares its storage with the {what}")
                }
            }
            rows.clone()
        } else {
            Rows::contiguous(xs.dtype(), dims, dim)
        };

        let inner: usize = dims[dim + 1..].iter().product();
        Ok(Self {
            log: options.log,
            rows: dims[..dim].iter().product::<usize>() * inner,
            len,
            inner,
            xs: rows,
            out,
            in_place,
            scale,
            softcap: options.softcap,
            mask,
            valid_len,
            non_finite: options.non_finite,
            causal: options.causal,
            queries,
            heads,
            slopes,
            sinks,
        })
    }

    /// The key that `row`'s query stands at: the last query is at the last key.
    pub fn position(&self, row: usize) -> i64 {
        (self.len + row % self.queries) as i64 - self.queries as i64
    }

    /// Entries of `row` from this index on are excluded.
    #[inline]
    pub fn limit(&self, row: usize) -> usize {
        if self.causal {
            self.valid_len.min((self.position(row) + 1).max(0) as usize)
        } else {
            self.valid_len
        }
    }

    pub fn head(&self, row: usize) -> usize {
        row / self.queries % self.heads
    }
}

/// Whether some axis steps within the span of the axes that have smaller strides.
fn overlaps(layout: &Layout) -> bool {
    let mut axes: Vec<_> = layout.stride().iter().zip(layout.dims()).filter(|a| *a.1 > 1).collect();
    axes.sort_unstable();
    let mut span = 0;
    layout.shape().elem_count() > 0
        && axes.into_iter().any(|(&stride, &size)| {
            let inside = stride <= span;
            span += stride * (size - 1);
            inside
        })
}
