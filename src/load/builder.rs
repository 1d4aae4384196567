//! A `VarBuilder` over a checkpoint.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::{Init, var_builder::SimpleBackend};

use super::checkpoint::Checkpoint;
use super::within;

pub(super) struct Backend(pub Checkpoint);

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
        within("Checkpoint::var_builder", self.0.read_scaled(name, dtype, device))
    }

    /// A reader that found a matrix's scales would apply them a second time.
    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains(name) && !self.0.is_part(name)
    }
}
