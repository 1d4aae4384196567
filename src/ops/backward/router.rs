//! The backward pass of the router. Which experts were picked is a constant, so the selection bias
//! has no gradient.

use candle_core::{Result, Tensor};

use super::node::Value;
use crate::ops::stepwise::call;
use crate::spec::{
    GradientSpec, Operands, RouterGradientSpec, RouterOptions, RouterSpec, TokenLookup,
};

const OP: &str = "router";

/// Joins `weights`, which routing `logits` gave with `ids`, to the graph.
pub(in crate::ops) fn track(
    weights: Value,
    (options, lookup): (RouterOptions, Option<TokenLookup>),
    logits: &Tensor,
    ids: Tensor,
) -> Result<Tensor> {
    let input = logits.clone();
    weights.track(OP, [logits], move |weights, grad, gradients| {
        let mut operands = Operands::new(OP, &input);
        let mut forward = RouterSpec::new(&mut operands, &options, &input)?;
        lookup.iter().try_for_each(|lookup| forward.look_up(&mut operands, lookup))?;
        let spec = GradientSpec::Router(RouterGradientSpec {
            forward,
            weights: operands.rows("the weights", weights)?,
            ids: operands.rows("the ids", &ids)?,
            grads: operands.rows("the gradient", grad)?,
        });
        let gradient = call(spec, operands, input.dims())?.run()?;
        gradients.add(&input, || Ok(gradient));
        Ok(())
    })
}
