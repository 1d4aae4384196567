//! The limits of `docs/limits.md` that concern the ops, and inputs that only look valid.

use candle_core::DType::{BF16, F32, U32};
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, InplaceOp1, Layout, Module, Result, Storage, Tensor};
use candle_moe_ops::{
    ExpertWeights, Experts, Format, MoeConfig, Router, Routing, Softmax, mul_mat_id, softmax,
};

use crate::inputs::{CPU, bits, floats, normal, random_layer, refused};

/// One element short of `dims`.
fn short(dims: &[usize], storage: fn(usize) -> CpuStorage) -> Tensor {
    let storage = Storage::Cpu(storage(dims.iter().product::<usize>() - 1));
    Tensor::from_storage(storage, dims, BackpropOp::none(), false)
}

#[test]
fn a_tensor_that_passes_the_end_of_its_storage_is_refused() -> Result<()> {
    const OUTSIDE: &str = "within its storage";
    let bad = |dims: &[usize]| short(dims, |len| CpuStorage::F32(vec![0.0; len]));
    let bad_ids = short(&[2, 4], |len| CpuStorage::U32(vec![0; len]));
    let (xs, ids) = (normal(1, &[2, 4])?, Tensor::zeros((2, 4), U32, CPU)?);
    let weights = ExpertWeights::from_tensor(&normal(2, &[2, 3, 4])?)?;
    refused(softmax(&bad(&[2, 4]), 1), &["softmax", "xs", OUTSIDE, "7 elements", "[2, 4]"]);
    refused(softmax(&bad(&[2, 4]).get(1)?, 0), &[OUTSIDE]);
    refused(Softmax::new().apply_in_place(&bad(&[2, 4]).t()?, 1), &[OUTSIDE]);
    refused(Softmax::new().mask(&bad(&[4])).apply(&xs, 1), &["mask", OUTSIDE]);
    refused(Router::top_k(1).route(&bad(&[2, 4])), &["logits", OUTSIDE]);
    refused(Router::top_k(1).selection_bias(&bad(&[4])).route(&xs), &["bias", OUTSIDE]);
    let routings = [Router::top_k(1).route(&xs)?];
    refused(candle_moe_ops::router_z_loss(&routings, Some(&bad(&[2]))), &["mask", OUTSIDE]);
    refused(Routing::new(xs.clone(), bad_ids.clone()), &["ids", OUTSIDE]);
    refused(mul_mat_id(&weights, &bad(&[2, 4]), &ids), &["xs", OUTSIDE]);
    refused(mul_mat_id(&weights, &xs, &bad_ids), &["ids", OUTSIDE]);
    refused(weights.bias(&bad(&[2, 3])), &["bias", OUTSIDE]);
    refused(ExpertWeights::from_tensor(&bad(&[2, 3, 4])), &["weights", OUTSIDE]);
    refused(ExpertWeights::quantize(&bad(&[2, 3, 32]), Format::Q8_0), &["weights", OUTSIDE]);
    refused(random_layer(Format::F16)?.forward(&bad(&[2, 256])), &["xs", OUTSIDE]);
    assert_eq!(floats(&softmax(&bad(&[2, 4]).get(0)?, 0)?)?, [0.25; 4]);
    Ok(())
}

#[test]
fn a_tensor_whose_storage_has_changed_type_is_refused() -> Result<()> {
    struct ToBytes;
    impl InplaceOp1 for ToBytes {
        fn name(&self) -> &'static str {
            "to-bytes"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
            *storage = CpuStorage::U8(vec![0; layout.shape().elem_count()]);
            Ok(())
        }
    }
    let (xs, floats) = (normal(1, &[2, 4])?, normal(2, &[2, 3, 4])?);
    let (weights, ids) = (ExpertWeights::from_tensor(&floats)?, Tensor::zeros((2, 1), U32, CPU)?);
    floats.inplace_op1(&ToBytes)?;
    refused(softmax(&floats, 2), &["softmax", "xs", "F32", "got U8"]);
    refused(mul_mat_id(&weights, &xs, &ids), &["weights", "F32", "got U8"]);
    Ok(())
}

#[test]
fn a_routing_whose_size_overflows_is_refused() -> Result<()> {
    let vast = |dtype| Tensor::zeros((), dtype, CPU)?.broadcast_as((4, 1 << 60));
    refused(Routing::new(vast(F32)?, vast(U32)?), &["Routing::new", "overflows"]);
    Ok(())
}

#[test]
fn any_number_of_empty_matrices_takes_no_time() -> Result<()> {
    const MANY: usize = 1 << 50;
    let gate_up = ExpertWeights::from_bytes(&[], Format::Q8_0, (MANY, 2, 0), CPU)?;
    let down = ExpertWeights::from_bytes(&[], Format::BF16, (MANY, 0, 1), CPU)?;
    assert!(gate_up.to_bytes()?.is_empty());
    assert_eq!(ExpertWeights::quantize(&gate_up.dequantize()?, Format::Q4_0)?.dims(), (MANY, 2, 0));
    let routing = Router::top_k(1).route(&normal(1, &[3, 4])?)?;
    let xs = Tensor::zeros((3, 0), BF16, CPU)?;
    assert_eq!(Experts::from_fused(gate_up, down)?.forward(&xs, &routing)?.dims(), [3, 0]);
    Ok(())
}

#[test]
fn no_tokens_may_have_any_number_of_slots() -> Result<()> {
    const MANY: usize = 1 << 59;
    let weights = ExpertWeights::from_tensor(&normal(1, &[2, 1, 1])?)?;
    let (xs, ids) = (Tensor::zeros((0, MANY, 1), F32, CPU)?, Tensor::zeros((0, MANY), U32, CPU)?);
    assert_eq!(mul_mat_id(&weights, &xs, &ids)?.dims(), [0, MANY, 1]);
    Ok(())
}

#[test]
fn the_cpu_takes_any_rank() -> Result<()> {
    let xs = normal(1, &[2; 16])?.permute(Vec::from_iter((0..16).rev()))?;
    assert_eq!(bits(&softmax(&xs, 5)?)?, bits(&softmax(&xs.contiguous()?, 5)?)?);
    Ok(())
}

#[test]
fn a_router_takes_1048576_experts() -> Result<()> {
    let logits = Tensor::arange(0f32, 1_048_576.0, CPU)?;
    assert_eq!(Router::top_k(2).route(&logits)?.ids().to_vec1::<u32>()?, [1_048_575, 1_048_574]);
    Ok(())
}

#[test]
fn a_config_has_limits_on_its_sizes_and_its_nesting() -> Result<()> {
    let config = |hidden: usize, depth: usize| {
        let (open, close) = ("[".repeat(depth - 1), "]".repeat(depth - 1));
        MoeConfig::from_json(&format!(
            r#"{{"model_type": "mixtral", "hidden_size": {hidden}, "intermediate_size": 8,
                "num_local_experts": 4, "num_experts_per_tok": 2, "unknown": {open}0{close}}}"#
        ))
    };
    assert_eq!(config(1 << 24, 127)?.expert_count()?, 4);
    refused(config((1 << 24) + 1, 1), &["hidden_size", "16777216", "got 16777217"]);
    for depth in [128, 1 << 20] {
        refused(config(8, depth), &["recursion limit"]);
    }
    Ok(())
}
