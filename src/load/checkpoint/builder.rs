//! A `VarBuilder` over a checkpoint.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::{Init, VarBuilder, var_builder::SimpleBackend};

use super::Checkpoint;
use crate::format::Format;
use crate::load::within;

impl Checkpoint {
    /// A builder for the rest of a model: it gives each [`tensor`](Self::tensor) in `dtype`.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(Backend(self.clone())), dtype, device.clone())
    }
}

struct Backend(Checkpoint);

impl SimpleBackend for Backend {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, on: &Device) -> Result<Tensor> {
        let tensor = self.get_unchecked(name, dtype, on)?;
        if tensor.shape() != &shape {
            let (expected, got) = (shape.dims(), tensor.dims());
            bail!("Checkpoint::var_builder: expected {name} of shape {expected:?}, got {got:?}")
        }
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = self.0.read_tensor(name, Format::from_dtype(dtype), device);
        within("Checkpoint::var_builder", tensor)?.to_dtype(dtype)
    }

    /// A reader that found a matrix's scales would apply them a second time.
    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains(name) && !self.0.is_part(name)
    }
}
