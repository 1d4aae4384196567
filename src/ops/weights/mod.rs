//! A stack of expert matrices, dense or quantised.

mod convert;
mod host;
mod transfer;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::copy;
use crate::format::{Format, panel::PANEL_ROWS};
use crate::spec::{
    ACTIVATION_TYPES, FLOAT_TYPES, Matrices, Operands, check_device, check_dims, check_dtype,
    checked_shape,
};

pub(crate) use host::WeightsWriter;
pub(crate) use transfer::with_bytes;

/// E matrices of N rows by K columns, in one [`Format`]. Clones share the weights.
///
/// Dense formats take any N and K. Quantised formats take any N, and K in whole blocks.
#[derive(Clone, Debug)]
pub struct ExpertWeights {
    format: Format,
    dims: (usize, usize, usize),
    /// Dense: `[E, N, K]`. Quantised: U8 `[E, panels, bytes in a panel]`; see `format::panel`.
    stored: Tensor,
    scale: Option<Tensor>,
    bias: Option<Tensor>,
    exact: bool,
}

/// `tensor` as kernels read it: of type `dtype`, with adjacent entries in each row.
fn kernel_ready(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let tensor = copy::to_dtype(tensor, dtype)?;
    let last = tensor.rank() - 1;
    if tensor.stride()[last] == 1 || tensor.dims()[last] <= 1 {
        Ok(tensor)
    } else {
        copy::contiguous(&tensor)
    }
}

/// `tensor` as it is kept. A copy of a tensor that is being trained would go stale, so such a
/// tensor is made ready on each call.
fn kept(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.track_op() { Ok(tensor.clone()) } else { kernel_ready(tensor, dtype) }
}

impl ExpertWeights {
    fn plain(format: Format, dims: (usize, usize, usize), stored: Tensor) -> Self {
        Self { format, dims, stored, scale: None, bias: None, exact: false }
    }

    /// Wraps F32, F16 or BF16 `weights` `[E, N, K]`.
    ///
    /// The storage is shared when K has stride 1. Otherwise it is copied once, or on each call if
    /// the tensor tracks gradients.
    ///
    /// # Errors
    /// If the rank or type does not fit.
    pub fn from_tensor(weights: &Tensor) -> Result<Self> {
        let op = "ExpertWeights::from_tensor";
        check_dtype(op, "weights", weights, ACTIVATION_TYPES)?;
        let format = Format::from_dtype(weights.dtype()).expect("the type was checked");
        Ok(Self::plain(format, stack_dims(op, weights.dims())?, kept(weights, weights.dtype())?))
    }

    /// Multiplies the output of matrix `e` by `scale[e]`, before any bias. `scale` is `[E]`.
    ///
    /// # Errors
    /// If its shape, type or device does not fit.
    pub fn scale(self, scale: &Tensor) -> Result<Self> {
        let scale = self.epilogue("ExpertWeights::scale", "a scale", scale, &[self.dims.0])?;
        Ok(Self { scale: Some(scale), ..self })
    }

    /// Adds `bias[e]` to the output of matrix `e`. `bias` is `[E, N]`.
    ///
    /// # Errors
    /// If its shape, type or device does not fit.
    pub fn bias(self, bias: &Tensor) -> Result<Self> {
        let bias =
            self.epilogue("ExpertWeights::bias", "a bias", bias, &[self.dims.0, self.dims.1])?;
        Ok(Self { bias: Some(bias), ..self })
    }

    fn epilogue(&self, op: &str, what: &str, values: &Tensor, dims: &[usize]) -> Result<Tensor> {
        check_dtype(op, what, values, FLOAT_TYPES)?;
        check_dims(op, what, values, dims)?;
        check_device(op, what, values, &self.stored)?;
        kept(values, DType::F32)
    }

    /// With `true`, activations are never rounded to 8 or 16 bits: slower, and as accurate as F32.
    #[must_use]
    pub fn exact_activations(self, exact: bool) -> Self {
        Self { exact, ..self }
    }

    /// `len` matrices from the `first` on, with their scales and biases, sharing their storage.
    ///
    /// # Errors
    /// If the range passes the last matrix.
    pub fn narrow(&self, first: usize, len: usize) -> Result<Self> {
        let (experts, n, k) = self.dims;
        if first.checked_add(len).is_none_or(|end| end > experts) {
            bail!(
                "ExpertWeights::narrow: expected a range within {experts} experts, got {len} from {first}"
            )
        }
        let narrow = |tensor: &Tensor| tensor.narrow(0, first, len);
        self.replaced((len, n, k), narrow(&self.stored)?, narrow)
    }

    /// The same weights on `device`.
    ///
    /// # Errors
    /// If the copy fails.
    pub fn to_device(&self, device: &Device) -> Result<Self> {
        let moved = |tensor: &Tensor| transfer::move_to(tensor, device);
        self.replaced(self.dims, moved(&self.stored)?, moved)
    }

    /// `(E, N, K)`.
    pub fn dims(&self) -> (usize, usize, usize) {
        self.dims
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Other matrices in this format, with `change` applied to the scale and the bias.
    fn replaced(
        &self,
        dims: (usize, usize, usize),
        stored: Tensor,
        change: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let scale = self.scale.as_ref().map(&change).transpose()?;
        let bias = self.bias.as_ref().map(&change).transpose()?;
        Ok(Self { dims, stored, scale, bias, ..*self })
    }

    /// `len` rows of every matrix from the `first` on. Only quantised rows that start inside a
    /// panel, or that would keep such a copy's source alive, are copied.
    pub(crate) fn rows(&self, first: usize, len: usize) -> Result<Self> {
        let (experts, n, k) = self.dims;
        let stored = if self.format.dtype().is_some() {
            self.stored.narrow(1, first, len)?
        } else if first.is_multiple_of(PANEL_ROWS) && len.is_multiple_of(PANEL_ROWS) {
            self.stored.narrow(1, first / PANEL_ROWS, len / PANEL_ROWS)?
        } else {
            let row_bytes = self.format.row_bytes(k);
            let mut writer = WeightsWriter::new("Experts", self.format, (experts, len, k))?;
            for expert in 0..experts {
                let bytes = self.narrow(expert, 1)?.to_bytes()?;
                debug_assert_eq!(bytes.len(), n * row_bytes);
                writer.write_bytes(expert, &bytes[first * row_bytes..][..len * row_bytes])?;
            }
            writer.finish(self.stored.device())?.stored
        };
        let rows = |values: &Tensor| match values.rank() {
            2 => values.narrow(1, first, len),
            _ => Ok(values.clone()),
        };
        self.replaced((experts, len, k), stored, rows)
    }

    pub(crate) fn stored(&self) -> &Tensor {
        &self.stored
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.stored].into_iter().chain(&self.scale).chain(&self.bias)
    }

    /// Adds these weights to a call.
    pub(crate) fn matrices(&self, operands: &mut Operands) -> Result<Matrices> {
        let stored = kernel_ready(&self.stored, self.stored.dtype())?;
        let buffer = operands.buffer("the weights", &stored)?;
        let mut f32_rows = |what: &str, values: &Option<Tensor>| {
            let values = values.as_ref().map(|values| kernel_ready(values, DType::F32));
            operands.optional_rows(what, values.transpose()?.as_ref())
        };
        Ok(Matrices {
            format: self.format,
            experts: self.dims.0,
            n: self.dims.1,
            k: self.dims.2,
            buffer,
            offset: stored.layout().start_offset(),
            expert_stride: stored.stride()[0],
            row_stride: stored.stride()[1],
            scale: f32_rows("the weights' scale", &self.scale)?,
            bias: f32_rows("the weights' bias", &self.bias)?,
            exact: self.exact,
        })
    }
}

fn stack_dims(op: &str, dims: &[usize]) -> Result<(usize, usize, usize)> {
    checked_shape(op, dims)?;
    match *dims {
        [experts, n, k] => Ok((experts, n, k)),
        _ => bail!("{op}: expected weights of shape [E, N, K], got {dims:?}"),
    }
}
