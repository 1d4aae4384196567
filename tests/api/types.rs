//! What every public type promises, and the defaults.

use std::fmt::Debug;

use candle_core::{Module, Result, Tensor};
use candle_moe_ops::{
    Activation, ExpertWeights, Experts, Format, GroupScore, MoeLayer, NonFinite, Projection,
    Router, Routing, Scoring, Softmax, softmax,
};

use crate::inputs::{CPU, bits, floats, normal, random_layer};

#[test]
fn every_type_is_debug_send_sync_and_clone() -> Result<()> {
    fn describe<T: Debug + Send + Sync + Clone + 'static>(value: &T) -> String {
        format!("{:?}", value.clone())
    }
    let layer: MoeLayer = random_layer(Format::Q4_0)?;
    let weights = ExpertWeights::from_tensor(&normal(1, &[1, 300, 300])?)?;
    let texts = [
        describe(&Format::Q4K),
        describe(&Activation::Relu2),
        describe(&GroupScore::Max),
        describe(&NonFinite::Saturate),
        describe(&Projection::Up),
        describe(&Scoring::Sigmoid),
        describe(&Softmax::new()),
        describe(&Router::top_k(1)),
        describe(&layer.route(&normal(2, &[1, 256])?)?),
        describe(&weights),
        describe::<Experts>(layer.experts()),
        describe(&layer),
    ];
    assert!(texts.iter().all(|text| text.len() < 4000), "Debug should not print the weights");
    Ok(())
}

#[test]
fn defaults() -> Result<()> {
    assert_eq!(Activation::default(), Activation::Silu);
    assert_eq!(NonFinite::default(), NonFinite::Propagate);
    assert_eq!(Scoring::default(), Scoring::Softmax);
    let xs = normal(1, &[2, 9])?;
    assert_eq!(bits(&Softmax::default().apply(&xs, 1)?)?, bits(&softmax(&xs, 1)?)?);
    let explicit = Router::top_k(3).scoring(Scoring::Softmax).renormalize(true).scale(1.0);
    assert_eq!(
        bits(Router::top_k(3).route(&xs)?.weights())?,
        bits(explicit.route(&xs)?.weights())?
    );
    Ok(())
}

#[test]
fn a_custom_routing_holds_what_it_was_given() -> Result<()> {
    let routing = Routing::new(Tensor::new(&[0.25f64, 2.], CPU)?, Tensor::new(&[7i64, -1], CPU)?)?;
    assert_eq!(routing.weights().to_vec1::<f64>()?, [0.25, 2.]);
    assert_eq!(routing.ids().to_vec1::<i64>()?, [7, -1]);
    assert!(routing.logits().is_none());
    Ok(())
}

#[test]
fn softmaxes_can_replace_candles() -> Result<()> {
    let xs = normal(1, &[3, 4, 50])?;
    let pairs = [
        (softmax(&xs, 1)?, candle_nn::ops::softmax(&xs, 1)?),
        (candle_moe_ops::softmax_last_dim(&xs)?, candle_nn::ops::softmax_last_dim(&xs)?),
        (candle_moe_ops::log_softmax(&xs, 0)?, candle_nn::ops::log_softmax(&xs, 0)?),
    ];
    for (ours, candles) in pairs {
        assert!(floats(&(ours - candles)?)?.iter().all(|difference| difference.abs() < 1e-5));
    }
    Ok(())
}

#[test]
fn a_layer_is_a_module() -> Result<()> {
    let (layer, xs) = (random_layer(Format::Q8_0)?, normal(1, &[2, 3, 256])?);
    let boxed: Box<dyn Module> = Box::new(layer.to_device(CPU)?);
    assert_eq!(bits(&boxed.forward(&xs)?)?, bits(&xs.apply(&layer)?)?);
    Ok(())
}
