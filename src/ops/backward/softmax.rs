//! The backward pass of softmax and log-softmax.

use candle_core::{DType, Result, Tensor};

use super::node::Value;
use super::sum_to;
use crate::ops::stepwise::call;
use crate::spec::{
    GradientSpec, Operands, SoftmaxGradientSpec, SoftmaxOperand, SoftmaxOptions, SoftmaxSpec,
};

/// A validated softmax.
#[derive(Clone)]
pub(in crate::ops) struct Forward {
    pub op: &'static str,
    pub options: SoftmaxOptions,
    pub xs: Tensor,
    pub dim: usize,
}

impl Forward {
    /// Joins `result` to the graph.
    pub fn track(&self, result: Value) -> Result<Tensor> {
        let forward = self.clone();
        result.track(
            self.op,
            self.operands().map(|operand| operand.1),
            move |ys, grad, gradients| {
                for (wanted, operand) in forward.operands() {
                    let (forward, ys, grad) = (forward.clone(), ys.clone(), grad.clone());
                    let shape = operand.shape().clone();
                    gradients
                        .add(operand, move || forward.gradient(wanted, shape.dims(), &ys, &grad));
                }
                Ok(())
            },
        )
    }

    fn operands(&self) -> impl Iterator<Item = (SoftmaxOperand, &Tensor)> {
        let all = [
            (SoftmaxOperand::Input, Some(&self.xs)),
            (SoftmaxOperand::Mask, self.options.mask.as_ref()),
            (SoftmaxOperand::Slopes, self.options.slopes.as_ref()),
            (SoftmaxOperand::Sinks, self.options.sinks.as_ref()),
        ];
        all.into_iter().filter_map(|(kind, tensor)| Some((kind, tensor?)))
    }

    /// The gradient of the operand `wanted`, whose shape is `dims`.
    fn gradient(
        &self,
        wanted: SoftmaxOperand,
        dims: &[usize],
        ys: &Tensor,
        grad: &Tensor,
    ) -> Result<Tensor> {
        let Self { op, options, xs, dim } = self;
        let mut operands = Operands::new(op, xs);
        let is_summed = wanted != SoftmaxOperand::Input;
        let spec = GradientSpec::Softmax(SoftmaxGradientSpec {
            forward: SoftmaxSpec::new(&mut operands, options, xs, *dim, false)?,
            ys: operands.rows_along("the result", ys, *dim)?,
            grads: operands.rows_along("the gradient", grad, *dim)?,
            wanted,
            out_dtype: if is_summed && xs.dtype() != DType::F64 { DType::F32 } else { xs.dtype() },
        });
        if wanted.is_per_row() {
            sum_to(&call(spec, operands, &xs.dims()[..*dim])?.run()?, &[dims[0], 1])
        } else {
            sum_to(&call(spec, operands, xs.dims())?.run()?, dims)
        }
    }
}
