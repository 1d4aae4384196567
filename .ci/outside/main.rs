//! A stranger's program: it trains on a layer in every format, through the public API alone.

use candle_core::{Device, Module, Result, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Experts, MoeLayer, Router, backend_name, softmax};

const FORMATS: &str =
    "f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4";

fn main() -> Result<()> {
    let random = |dims: &[usize]| Tensor::randn(0f32, 0.1, dims, &Device::Cpu);
    let energy = |values: &Tensor| values.sqr()?.sum_all()?.to_scalar::<f32>();
    let (gate, floats) =
        (candle_nn::Linear::new(random(&[2, 256])?, None), random(&[2, 256, 256])?);
    for format in FORMATS.split(' ') {
        let layer = |weights: ExpertWeights| {
            let experts = Experts::new(weights.clone(), weights.clone(), weights)?;
            MoeLayer::new(gate.clone(), Router::top_k(2), experts)
        };
        let weights = ExpertWeights::quantize(&floats, format.parse()?)?;
        let dense = layer(ExpertWeights::from_tensor(&weights.dequantize()?)?)?;
        let rounded = layer(weights)?;
        for tokens in [1, 9] {
            let xs = random(&[tokens, 256])?;
            let expected = dense.forward(&xs)?;
            let error = energy(&(rounded.forward(&xs)? - &expected)?)? / energy(&expected)?;
            assert!(error < 1e-3, "{format}, {tokens} tokens: NMSE {error}");
        }
        let xs = Var::from_tensor(&random(&[2, 256])?)?;
        let gradients = softmax(&rounded.forward(&xs)?, 1)?.sqr()?.backward()?;
        assert!(energy(gradients.get(&xs).expect("a gradient"))? > 0.0, "{format}");
    }
    println!("every format ran on {}", backend_name(&Device::Cpu)?);
    Ok(())
}
