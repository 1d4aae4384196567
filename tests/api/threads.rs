//! Results do not depend on threads, and the environment picks the CPU tier.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::{Module, Result, Var};
use candle_moe_ops::{
    ExpertWeights, Format, MoeLayer, Projection, Router, Softmax, backend_name, hooks, log_softmax,
    mul_mat_id, softmax,
};
use rayon::prelude::*;

use crate::support::{CPU, bits, in_child, normal, random_layer};
use crate::training::{layer_of, variables};

fn layers() -> Result<Vec<MoeLayer>> {
    [Format::F32, Format::BF16, Format::Q4K].into_iter().map(random_layer).collect()
}

/// A hash of every op's output and of a layer's gradients, at sizes that use the thread pool.
fn digest(layers: &[MoeLayer], seed: u64) -> Result<u64> {
    let (xs, mut hasher) = (normal(seed, &[70, 256])?, DefaultHasher::new());
    let (long, routing) =
        (normal(seed, &[150_000])?, Router::top_k(3).route(&normal(seed, &[70, 4])?)?);
    let weights = ExpertWeights::quantize(&normal(seed, &[4, 70, 256])?, Format::Q5K)?;
    let in_place = long.reshape((5, 100, 300))?.copy()?;
    Softmax::new().causal().mask(&normal(seed, &[300])?).apply_in_place(&in_place, 2)?;
    let mut outputs = vec![
        softmax(&long, 0)?,
        log_softmax(&long.reshape((500, 300))?, 0)?,
        Router::top_k(8).route(&long.reshape((500, 300))?)?.weights().clone(),
        weights.dequantize()?,
        in_place,
        mul_mat_id(&weights, &xs, routing.ids())?,
    ];
    for layer in layers {
        outputs.extend([layer.forward(&xs)?, layer.forward(&xs.get(0)?)?]);
    }
    let (mut trained, tokens) = (variables()?, Var::from_tensor(&normal(seed, &[70, 300])?)?);
    let tensors: Vec<_> = trained.iter().map(Var::as_tensor).collect();
    let gradients = softmax(&layer_of(&tensors)?.forward(&tokens)?, 1)?.sqr()?.backward()?;
    trained.push(tokens);
    let (a, b) = (normal(seed, &[4, 2, 256])?, normal(seed, &[4, 256, 2])?);
    outputs.push(layers[2].clone().adapter(Projection::Up, &a, &b, 0.1)?.forward(&xs)?);
    outputs.extend(
        trained.iter().map(|variable| gradients.get(variable).expect("a gradient").clone()),
    );
    outputs.iter().try_for_each(|output| bits(output).map(|bits| bits.hash(&mut hasher)))?;
    Ok(hasher.finish())
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    for (tier, _) in hooks::cpu_tiers().into_iter().filter(|tier| tier.1) {
        let digests = ["1", "3", "64"].map(|threads| {
            let env = [("CANDLE_MOE_ISA", tier), ("CANDLE_NUM_THREADS", threads)];
            in_child(&env, || {
                let pool = candle_core::utils::barrier_pool().n_workers() + 1;
                assert_eq!(pool.to_string(), threads);
                Ok(digest(&layers()?, 1)?.to_string())
            })
        });
        assert!(digests.iter().all(|digest| *digest == digests[0]), "{tier}: {digests:?}");
    }
}

#[test]
fn sixteen_threads_may_call_at_once() -> Result<()> {
    let (layers, start) = (&layers()?, &std::sync::Barrier::new(16));
    let expected = [digest(layers, 0)?, digest(layers, 1)?];
    std::thread::scope(|scope| {
        for thread in 0..16 {
            scope.spawn(move || {
                start.wait();
                assert_eq!(digest(layers, thread as u64 % 2).unwrap(), expected[thread % 2]);
            });
        }
    });
    Ok(())
}

#[test]
fn calls_may_come_from_a_rayon_pool() -> Result<()> {
    let layers = layers()?;
    let pool = rayon::ThreadPoolBuilder::new().num_threads(3).build().expect("threads start");
    let all = || (0..6).into_par_iter().map(|_| digest(&layers, 2)).collect::<Result<Vec<_>>>();
    let expected = digest(&layers, 2)?;
    assert_eq!(pool.install(all)?, [expected; 6]);
    assert_eq!(candle_core::utils::with_threadpool(|| digest(&layers, 2))?, expected);
    Ok(())
}

#[test]
fn an_error_leaves_the_next_call_working() -> Result<()> {
    let layers = layers()?;
    let before = digest(&layers, 3)?;
    // The first of these fails inside the thread pool.
    assert!(ExpertWeights::quantize(&normal(1, &[2, 64, 32])?.log()?, Format::Q4_0).is_err());
    assert!(layers[0].forward(&normal(1, &[2, 255])?).is_err());
    assert!(softmax(&normal(1, &[1])?.broadcast_as((1 << 28, 1 << 28))?, 1).is_err());
    assert_eq!(digest(&layers, 3)?, before);
    Ok(())
}

#[test]
fn the_environment_picks_the_tier() {
    let tiers = hooks::cpu_tiers();
    let name = |wanted: &str| {
        let name = || Ok(backend_name(CPU).map_or_else(|error| error.to_string(), String::from));
        in_child(&[("CANDLE_MOE_ISA", wanted)], name)
    };
    for &(tier, available) in &tiers {
        if let Some(got) = name(tier) {
            assert!(if available { got == tier } else { got.contains("CANDLE_MOE_ISA") }, "{got}");
        }
    }
    if let Some(got) = name("") {
        assert_eq!(Some(&*got), tiers.iter().find(|tier| tier.1).map(|tier| tier.0));
    }
}

#[test]
fn an_unknown_tier_is_an_error_that_lists_the_choices() {
    in_child(&[("CANDLE_MOE_ISA", "sse9")], || {
        for error in [backend_name(CPU).unwrap_err(), softmax(&normal(1, &[4])?, 0).unwrap_err()] {
            let message = error.to_string();
            assert!(message.contains("CANDLE_MOE_ISA=sse9"), "{message}");
            assert!(hooks::cpu_tiers().iter().all(|tier| message.contains(tier.0)), "{message}");
        }
        Ok(String::new())
    });
}

#[test]
fn in_place_calls_that_mask_each_other_finish() -> Result<()> {
    let (a, b) = (normal(1, &[4, 8])?, normal(2, &[4, 8])?);
    let repeat =
        |xs, mask| (0..20_000).try_for_each(|_| Softmax::new().mask(mask).apply_in_place(xs, 1));
    let (first, second) = rayon::join(|| repeat(&a, &b), || repeat(&b, &a));
    first.and(second)?;
    for xs in [a, b] {
        assert!((xs.sum_all()?.to_scalar::<f32>()? - 4.0).abs() < 1e-5);
    }
    Ok(())
}
