//! How much memory weights and calls take. Each test counts in a process of its own.

use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Module, Result, Tensor, Var};
use candle_moe_ops::{
    ExpertWeights, Experts, Format, MoeConfig, MoeLayer, Router, Softmax, hooks, mul_mat_id,
};
use candle_nn::{VarBuilder, VarMap};
use support::formats::{self, stored_bytes};
use support::heap::{LARGEST, measure};

use crate::inputs::{CPU, in_child, normal, random_experts, random_weights, refused};

#[global_allocator]
static ALLOCATOR: support::heap::Counting = support::heap::Counting;

/// The most that `op` allocates beside its output.
fn scratch(op: impl FnOnce() -> Result<Tensor>) -> Result<usize> {
    let (output, _, peak) = measure(op)?;
    Ok(peak - output.elem_count() * output.dtype().size_in_bytes())
}

fn alone(body: impl FnOnce() -> Result<()>) {
    in_child(&[], || {
        hooks::set_cpu_threads(2);
        body().map(|()| String::new())
    });
}

#[test]
fn scratch_does_not_grow_with_the_batch() {
    const TOKENS: usize = 5000;
    // Chunks differ a little in size, and a thread may take no job in the smaller call.
    let bound = |small: usize| small * 3 / 2 + (64 << 10);
    alone(move || {
        for format in [Format::F16, Format::Q4_0] {
            let (weights, experts) =
                (random_weights(1, format, (4, 16, 32))?, random_experts(format, 4, 32, 64)?);
            let [small, large] = [TOKENS, 10 * TOKENS].map(|tokens| {
                let routing = Router::top_k(2).route(&normal(2, &[tokens, 4])?)?;
                let xs = normal(3, &[tokens, 32])?.to_dtype(DType::BF16)?;
                Result::Ok([
                    scratch(|| mul_mat_id(&weights, &xs, routing.ids()))?,
                    scratch(|| experts.forward(&xs, &routing))?,
                    scratch(|| candle_moe_ops::softmax(&xs, 1))?,
                ])
            });
            let (small, large) = (small?, large?);
            assert!(
                (0..3).all(|op| large[op] <= bound(small[op])),
                "{format}: {small:?}, then {large:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn weights_are_held_once_and_never_expanded() {
    alone(|| {
        let (xs, ids) = (normal(1, &[40, 1024])?, Tensor::zeros((40, 1), DType::U32, CPU)?);
        for format in formats::unpackers() {
            let size = stored_bytes(format, 4 * 1024 * 1024);
            let bytes = vec![0; size];
            let (weights, held, peak) =
                measure(|| ExpertWeights::from_bytes(&bytes, format, (4, 1024, 1024), CPU))?;
            assert!(
                size <= held && peak <= size * 107 / 100,
                "{format}: {held}, at most {peak}, for {size}"
            );
            for (tokens, exact) in [(1, false), (40, false), (9, true)] {
                let (xs, ids) = (xs.narrow(0, 0, tokens)?, ids.narrow(0, 0, tokens)?);
                let weights = weights.clone().exact_activations(exact);
                let ((), kept, peak) = measure(|| mul_mat_id(&weights, &xs, &ids).map(drop))?;
                assert!(held + kept <= size * 107 / 100, "{format}: a call kept {kept} bytes");
                // One matrix is 1 MiB even at a byte a weight.
                assert!(peak < 1 << 20, "{format}: {tokens} tokens took {peak} bytes");
            }
            let (xs, ids) = (Var::from_tensor(&xs.narrow(0, 0, 9)?)?, ids.narrow(0, 0, 9)?);
            let ys = mul_mat_id(&weights, &xs, &ids)?;
            let peak = measure(|| ys.backward())?.2;
            assert!(peak < 1 << 20, "{format}: the backward pass took {peak} bytes");
        }
        Ok(())
    });
}

#[test]
fn clones_shards_and_fused_halves_share_their_weights() {
    alone(|| {
        for format in [Format::BF16, Format::Q8_0] {
            let (gate_up, down) = (
                random_weights(1, format, (4, 512, 256))?,
                random_weights(2, format, (4, 256, 256))?,
            );
            let (_, _, peak) = measure(|| {
                let experts = Experts::from_fused(gate_up.clone(), down.clone())?;
                Result::Ok((experts.shard(1, 2)?, experts.to_device(CPU)?, gate_up.narrow(1, 3)?))
            })?;
            assert!(peak < 16 << 10, "{format}: {peak} bytes");
        }
        Ok(())
    });
}

#[test]
fn a_layer_over_transposed_variables_copies_none() {
    const STACK: usize = 256 * 128 * 64 * size_of::<f32>();
    alone(|| {
        for family in ["gpt_oss", "llama4"] {
            let config = MoeConfig::from_json(&format!(
                r#"{{"model_type": "{family}", "num_hidden_layers": 1, "hidden_size": 128,
                "intermediate_size": 64, "num_local_experts": 256, "num_experts_per_tok": 2}}"#
            ))?;
            let (map, xs) = (VarMap::new(), normal(1, &[1, 128])?);
            let layer = MoeLayer::load(&config, VarBuilder::from_varmap(&map, DType::F32, CPU))?;
            let (ys, _, peak) = measure(|| layer.forward(&xs))?;
            assert!(peak < STACK / 128, "{family}: a token took {peak} bytes");
            // Gate, up and down each have a gradient of a stack's size.
            let peak = measure(|| candle_moe_ops::backward(&ys))?.2;
            assert!(peak < 3 * STACK + STACK / 4, "{family}: its gradients took {peak} bytes");
        }
        Ok(())
    });
}

#[test]
fn halves_that_must_be_copied_free_the_fused_matrices() {
    alone(|| {
        let (_experts, held, _) = measure(|| {
            let gate_up = random_weights(1, Format::Q8_0, (4, 2 * 120, 256))?;
            Experts::from_fused(gate_up, random_weights(2, Format::F16, (4, 256, 120))?)
        })?;
        let size = stored_bytes(Format::Q8_0, 4 * 2 * 128 * 256)
            + stored_bytes(Format::F16, 4 * 256 * 120);
        assert!(held <= size * 107 / 100, "{held} bytes for {size}");
        Ok(())
    });
}

#[test]
fn softmax_expands_no_mask_and_copies_no_view() {
    alone(|| {
        let xs = normal(1, &[64, 64, 256])?.transpose(0, 1)?;
        let op = Softmax::new().causal().mask(&normal(2, &[256])?.to_dtype(DType::F16)?);
        let (out_of_place, in_place) =
            (scratch(|| op.apply(&xs, 2))?, measure(|| op.apply_in_place(&xs, 2))?.2);
        assert!(
            out_of_place.max(in_place) < xs.elem_count() / 4,
            "{out_of_place} and {in_place} bytes"
        );
        Ok(())
    });
}

/// The blocks fit, but not one matrix in F32. candle's own copy of the view would abort.
#[test]
fn quantising_a_broadcast_view_that_cannot_be_expanded_is_an_error() {
    const SIDE: usize = 2048;
    // The limit ends before an error is shown: naming its backtrace's frames takes more than that.
    let limited = |make: &dyn Fn() -> Result<ExpertWeights>| {
        LARGEST.store(SIDE * SIDE, Relaxed);
        let weights = make();
        LARGEST.store(usize::MAX, Relaxed);
        weights
    };
    alone(|| {
        limited(&|| random_weights(1, Format::Q4_0, (1, SIDE, SIDE)))?;
        for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
            let view = Tensor::ones((), dtype, CPU)?.broadcast_as((1, SIDE, SIDE))?;
            refused(limited(&|| ExpertWeights::quantize(&view, Format::Q4_0)), &["out of memory"]);
        }
        Ok(())
    });
}
