//! Single rows of a matrix, decoded on its own device.
//!
//! The gradient of a product's input is `gradient · W`, which for a one-hot gradient is a row of `W`.
//! With each panel of a quantised matrix as an expert, that kernel decodes only the panels that are
//! asked for, in any format and on any backend.

use candle_core::{DType, Result, Tensor};

use super::stepwise::PairIds;
use crate::format::panel::PANEL_ROWS;
use crate::tensors::copy;
use crate::weights::ExpertWeights;

#[derive(Clone, Debug)]
pub(crate) struct RowReader {
    matrix: ExpertWeights,
    /// I64, on the matrix's device: the numbers up to [`PANEL_ROWS`], and then the last row's.
    numbers: Tensor,
}

impl RowReader {
    /// `matrix` is a stack of one, and not empty.
    pub fn new(matrix: &ExpertWeights) -> Result<Self> {
        let numbers = (0..=PANEL_ROWS).chain([matrix.dims().1 - 1]).map(|number| number as i64);
        let numbers = Tensor::from_iter(numbers, matrix.stored().device())?;
        Ok(Self { matrix: matrix.clone(), numbers })
    }

    /// F32 `[T, K]` for I64 `ids` `[T]`, times the matrix's scale. An id with no row gives zeros.
    pub fn read(&self, op: &'static str, ids: &Tensor) -> Result<Tensor> {
        let number = |index: usize| self.numbers.narrow(0, index, 1);
        let within =
            ids.broadcast_maximum(&number(0)?)?.broadcast_minimum(&number(PANEL_ROWS + 1)?)?;
        let mut factors = within.eq(ids)?.to_dtype(DType::F32)?.unsqueeze(1)?;
        if let Some(scale) = self.matrix.scales() {
            factors = factors.broadcast_mul(&copy::to_dtype(scale, DType::F32)?)?;
        }
        let rows = if self.matrix.format().dtype().is_some() {
            let table = copy::contiguous(&self.matrix.stored().squeeze(0)?)?;
            copy::to_dtype(&table.index_select(&within, 0)?, DType::F32)?
        } else {
            let (panels, size) = (self.matrix.panels()?, number(PANEL_ROWS)?);
            let panel = within.broadcast_div(&size)?;
            let row = (within - panel.broadcast_mul(&size)?)?.reshape(((), 1, 1))?;
            let one_hot = row.broadcast_eq(&self.numbers.narrow(0, 0, PANEL_ROWS)?)?;
            let (ids, tokens, experts) = (panel.unsqueeze(1)?, ids.elem_count(), panels.dims().0);
            let pairs = PairIds { op, ids: Some(ids), tokens, slots: 1, first_id: 0, experts };
            pairs.input_gradient(&panels, &one_hot.to_dtype(DType::F32)?, 1)?.squeeze(1)?
        };
        rows.broadcast_mul(&factors)
    }
}
