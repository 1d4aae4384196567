//! A validated routing.

use candle_core::{Result, Tensor, bail};

use super::{
    FLOAT_TYPES, ID_TYPES, Operands, Rows, check_dims, check_dtype, check_dtype_alone, check_finite,
};

/// The most experts that a router takes, on every backend.
const MAX_EXPERTS: usize = 1 << 20;

/// How a router turns logits into scores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scoring {
    /// A softmax over all experts.
    #[default]
    Softmax,
    /// `1 / (1 + exp(-logit))`.
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

/// How a group of experts is scored, from its experts' biased scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupScore {
    /// By its best expert.
    Max,
    /// By the sum of its best two, in f32; a group of one expert counts that one. Groups whose
    /// scores all underflow tie, and a tie goes to the lower group.
    TopTwoSum,
}

/// `count` runs of neighbouring experts, of which the best `keep` may be picked from. A tie goes
/// to the lower group.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub count: usize,
    pub keep: usize,
    pub score: GroupScore,
}

/// What the builder collects, not yet checked.
#[derive(Clone, Debug)]
pub(crate) struct RouterOptions {
    pub k: usize,
    pub scoring: Scoring,
    pub renormalize: bool,
    pub bias: Option<Tensor>,
    pub groups: Option<Groups>,
    pub scale: f64,
    pub sparsemixer_jitter: Option<f64>,
}

/// A table that gives each token its experts, and the tokens to look up.
#[derive(Clone, Debug)]
pub(crate) struct TokenLookup {
    /// Ids as floats, `[V, k]`.
    pub table: Tensor,
    pub token_ids: Tensor,
}

/// A validated [`TokenLookup`]. A token id that is out of range gives ids `0..k` with zero weights,
/// and so does one entry of the table for its own slot. Ids may repeat.
#[derive(Debug)]
pub(crate) struct LookupSpec {
    pub table: Rows,
    pub vocabulary: usize,
    /// A row of one entry for each token.
    pub token_ids: Rows,
}

impl RouterOptions {
    /// Checks the options against a number of experts.
    pub fn check(&self, op: &str, experts: usize) -> Result<()> {
        if experts > MAX_EXPERTS {
            bail!("{op}: expected at most {MAX_EXPERTS} experts, got {experts}")
        }
        check_finite(op, "scale", self.scale)?;
        if let Some(jitter) = self.sparsemixer_jitter {
            if !(jitter.is_finite() && jitter >= 0.0) {
                bail!("{op}: expected a finite jitter of 0 or more, got {jitter}")
            }
            let picks_otherwise = self.bias.is_some() || self.groups.is_some();
            if picks_otherwise || self.renormalize || self.scoring != Scoring::Softmax {
                bail!("{op}: expected sparsemixer with no other option than a scale")
            }
        }
        let mut eligible = experts;
        if let Some(Groups { count, keep, .. }) = self.groups {
            if count == 0 || !experts.is_multiple_of(count) {
                bail!("{op}: expected a group count that divides {experts} experts, got {count}")
            }
            if !(1..=count).contains(&keep) {
                bail!("{op}: expected to keep 1 to {count} groups, got {keep}")
            }
            eligible = experts / count * keep;
        }
        if !(1..=eligible).contains(&self.k) {
            bail!("{op}: expected k from 1 to the {eligible} eligible experts, got {}", self.k)
        }
        if let Some(bias) = &self.bias {
            check_dtype(op, "a selection bias", bias, FLOAT_TYPES)?;
            check_dims(op, "a selection bias", bias, &[experts])?;
        }
        Ok(())
    }

    /// Checks that these options can weigh the experts that `table` gives.
    pub fn check_table(&self, op: &str, table: &Tensor) -> Result<()> {
        let slots = table.dims2()?.1;
        let picks =
            self.bias.is_some() || self.groups.is_some() || self.sparsemixer_jitter.is_some();
        if picks || self.k != slots {
            bail!(
                "{op}: this layer takes {slots} experts by token id, so expected a router with that \
                 k and with no selection bias, groups or sparsemixer"
            )
        }
        Ok(())
    }
}

/// Gives F32 weights and U32 ids, both `[tokens, k]`. Logits are ranked as f32. A biased score
/// that is NaN counts as `-inf`, and a row of only `-inf` gives ids `0..k` whatever the bias.
#[derive(Debug)]
pub(crate) struct RouterSpec {
    pub tokens: usize,
    pub experts: usize,
    pub k: usize,
    pub logits: Rows,
    pub scoring: Scoring,
    pub renormalize: bool,
    /// One row of `experts` entries.
    pub bias: Option<Rows>,
    /// `None` when every group is kept.
    pub groups: Option<Groups>,
    pub scale: f32,
    /// For sparsemixer, twice its jitter. Then k is 2, and the only other option is the scale.
    pub sparsemixer_gap: Option<f32>,
    /// It takes the place of picking, so there is no bias, no groups and no sparsemixer.
    pub lookup: Option<LookupSpec>,
}

impl RouterSpec {
    pub fn new(operands: &mut Operands, options: &RouterOptions, logits: &Tensor) -> Result<Self> {
        let op = operands.op;
        check_dtype_alone(op, "logits", logits, FLOAT_TYPES)?;
        let Some((&experts, leading)) = logits.dims().split_last() else {
            bail!("{op}: expected logits of shape [.., E], got a scalar")
        };
        options.check(op, experts)?;
        Ok(Self {
            logits: operands.rows("logits", logits)?,
            tokens: leading.iter().product(),
            experts,
            k: options.k,
            scoring: options.scoring,
            renormalize: options.renormalize,
            bias: operands.optional_rows("the selection bias", options.bias.as_ref())?,
            groups: options.groups.filter(|groups| groups.keep < groups.count),
            scale: options.scale as f32,
            sparsemixer_gap: options.sparsemixer_jitter.map(|jitter| (2.0 * jitter) as f32),
            lookup: None,
        })
    }

    /// Takes each token's experts from a table that [fits](RouterOptions::check_table) the options.
    pub fn look_up(&mut self, operands: &mut Operands, lookup: &TokenLookup) -> Result<()> {
        let TokenLookup { table, token_ids } = lookup;
        check_dtype(operands.op, "token ids", token_ids, ID_TYPES)?;
        self.lookup = Some(LookupSpec {
            table: operands.rows("the table of experts by token", table)?,
            vocabulary: table.dim(0)?,
            token_ids: operands.rows("token ids", &token_ids.unsqueeze(token_ids.rank())?)?,
        });
        Ok(())
    }
}
