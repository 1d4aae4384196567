//! No op's results or gradients depend on threads, or on an earlier call's failure.

use std::hash::{DefaultHasher, Hash, Hasher};

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Tensor, Var};
use candle_moe_ops::{
    ExpertWeights, Format, MoeLayer, Projection, Router, Softmax, backward, hooks,
    load_balancing_loss, log_softmax, mul_mat_id, router_z_loss, softmax, softmax_last_dim,
};
use rayon::prelude::*;

use crate::inputs::{bits, in_child, layer_of, normal, random_layer, variables};

fn layers() -> Result<Vec<MoeLayer>> {
    [Format::F32, Format::BF16, Format::Q4K].into_iter().map(random_layer).collect()
}

fn results(layers: &[MoeLayer], seed: u64) -> Result<Vec<Tensor>> {
    let (xs, long) = (normal(seed, &[70, 256])?, normal(seed, &[150_000])?);
    let (rows, routing) =
        (long.reshape((500, 300))?, Router::top_k(3).route(&normal(seed, &[70, 4])?)?);
    let weights = ExpertWeights::quantize(&normal(seed, &[4, 70, 256])?, Format::Q5K)?;
    let in_place = long.reshape((5, 100, 300))?.copy()?;
    Softmax::new().causal().mask(&normal(seed, &[300])?).apply_in_place(&in_place, 2)?;
    let (wide, a, b) =
        (Router::top_k(8).route(&rows)?, normal(seed, &[4, 2, 256])?, normal(seed, &[4, 256, 2])?);
    let mut results = vec![
        softmax(&long, 0)?,
        softmax_last_dim(&rows.to_dtype(DType::F64)?)?,
        log_softmax(&rows, 0)?,
        in_place,
        wide.weights().clone(),
        wide.ids().clone(),
        weights.dequantize()?,
        mul_mat_id(&weights, &xs, routing.ids())?,
        mul_mat_id(&weights.exact_activations(true), &xs, routing.ids())?,
        mul_mat_id(
            &ExpertWeights::from_tensor(&normal(seed, &[4, 256, 170])?.t()?)?,
            &xs,
            routing.ids(),
        )?,
        layers[0].experts().forward(&xs, &routing)?,
        layers[2].clone().adapter(Projection::Up, &a, &b, 0.1)?.forward(&xs)?,
    ];
    for layer in layers {
        results.extend([layer.forward(&xs)?, layer.forward(&xs.get(0)?)?]);
    }
    Ok(results)
}

fn gradients_of(variables: &[Var], store: GradStore) -> Vec<Tensor> {
    variables.iter().map(|variable| store.get(variable).expect("a gradient").clone()).collect()
}

/// Both router losses, and gradients through them, the router and both softmaxes.
fn rowwise_gradients(seed: u64) -> Result<Vec<Tensor>> {
    let variable = |dims: &[usize]| Var::from_tensor(&normal(seed, dims)?);
    let inputs = [variable(&[4, 64, 300])?, variable(&[300])?, variable(&[4])?, variable(&[4])?];
    let [scores, mask, slopes, sinks] = &inputs;
    let op = Softmax::new().softcap(4.0).causal().mask(mask).alibi(slopes).sinks(sinks);
    let routings = [Router::top_k(8).renormalize(false).route(scores)?];
    let kept = normal(seed, &[4, 64])?.gt(-1f32)?;
    let losses =
        [load_balancing_loss(&routings, Some(&kept))?, router_z_loss(&routings, Some(&kept))?];
    let terms = [op.apply(scores, 2)?, log_softmax(scores, 1)?, routings[0].weights().clone()];
    let sum = (&losses[0] + &losses[1])?;
    let sum = terms.iter().try_fold(sum, |sum, term| sum + term.sqr()?.mean_all()?)?;
    Ok([losses.to_vec(), gradients_of(&inputs, sum.backward()?)].concat())
}

/// Through a dense layer by candle's backward pass, and through quantised weights by the crate's.
fn product_gradients(quantised: &MoeLayer, seed: u64) -> Result<Vec<Tensor>> {
    let variable = |dims: &[usize]| Var::from_tensor(&normal(seed, dims)?);
    let mut dense = variables()?;
    dense.push(variable(&[70, 300])?);
    let store = softmax(&layer_of(&dense)?.forward(&dense[3])?, 1)?.sqr()?.backward()?;

    let shapes: [&[usize]; 5] = [&[70, 256], &[4, 2, 256], &[4, 256, 2], &[4], &[4, 256]];
    let inputs = shapes.into_iter().map(variable).collect::<Result<Vec<_>>>()?;
    let [xs, a, b, scale, bias] = [0, 1, 2, 3, 4].map(|index| &inputs[index]);
    let routing = quantised.route(xs)?;
    let ys =
        quantised.clone().adapter(Projection::Down, a, b, 0.1)?.forward_routed(xs, &routing)?;
    let weights = quantised.experts().weights(Projection::Up).expect("it has them").clone();
    let ys = mul_mat_id(&weights.scale(scale)?.bias(bias)?, &ys, routing.ids())?;
    Ok([gradients_of(&dense, store), gradients_of(&inputs, backward(&ys.sqr()?)?)].concat())
}

/// A hash of every op's results and gradients, at sizes that use the thread pool.
fn digest(layers: &[MoeLayer], seed: u64) -> Result<u64> {
    let mut hasher = DefaultHasher::new();
    let all =
        [results(layers, seed)?, rowwise_gradients(seed)?, product_gradients(&layers[2], seed)?];
    for tensor in all.iter().flatten() {
        bits(tensor)?.hash(&mut hasher);
    }
    Ok(hasher.finish())
}

#[test]
fn bits_do_not_depend_on_the_thread_count() {
    for (tier, _) in hooks::cpu_tiers().into_iter().filter(|tier| tier.1) {
        let digests = ["1", "3", "64"].map(|threads| {
            // The losses also run on rayon, through candle's ops.
            in_child(&[("CANDLE_MOE_ISA", tier), ("RAYON_NUM_THREADS", threads)], || {
                hooks::set_cpu_threads(threads.parse()?);
                assert_eq!(hooks::cpu_threads().to_string(), threads);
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
    let all = || (0..6).into_par_iter().map(|_| digest(&layers, 2)).collect::<Result<Vec<_>>>();
    let expected = digest(&layers, 2)?;
    for threads in [1, 3, 64] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        assert_eq!(pool.expect("threads start").install(all)?, [expected; 6], "{threads} threads");
    }
    assert_eq!(candle_core::utils::with_threadpool(|| digest(&layers, 2))?, expected);
    Ok(())
}

#[test]
fn calls_may_come_from_a_job_of_candles_barrier_pool() -> Result<()> {
    let (layer, xs) = (random_layer(Format::Q4K)?, normal(1, &[70, 256])?);
    let (expected, results) = (bits(&layer.forward(&xs)?)?, std::sync::Mutex::new(Vec::new()));
    let pool = candle_core::utils::barrier_pool();
    pool.execute(|_| {
        let got = bits(&layer.forward(&xs).unwrap()).unwrap();
        results.lock().unwrap().push(got);
    });
    assert_eq!(results.into_inner().unwrap(), vec![expected; pool.n_workers() + 1]);
    Ok(())
}

#[test]
fn the_thread_count_is_what_was_asked_up_to_the_usable_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for (candle, rayon, expected) in
        [("1", "2", 1), ("2", "1", 2), ("", "1", 1), ("0", "2", 2), ("4096", "", 4096)]
    {
        let env = [("CANDLE_NUM_THREADS", candle), ("RAYON_NUM_THREADS", rayon)];
        if let Some(got) = in_child(&env, || Ok(hooks::cpu_threads().to_string())) {
            assert_eq!(got, cores.min(expected).to_string(), "{env:?}");
        }
    }
}

/// Binds `threads` to the core that this thread is on.
#[cfg(target_os = "linux")]
fn bind(threads: &[u32]) {
    // SAFETY: an empty set is all zeros, and the call reads a whole one.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut set);
        for &thread in threads {
            assert_eq!(libc::sched_setaffinity(thread as libc::pid_t, size_of_val(&set), &set), 0);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn binding_the_process_to_a_core_gives_one_thread_and_binding_one_thread_does_not() {
    let (cores, caller, main) =
        (std::thread::available_parallelism().unwrap().get(), 0, std::process::id());
    for (case, bound, expected) in [
        ("caller", vec![caller], cores),
        ("main", vec![main], cores),
        ("both", vec![caller, main], 1),
    ] {
        let got = in_child(&[("CANDLE_NUM_THREADS", "4096"), ("BOUND", case)], || {
            let caller = std::thread::spawn(move || {
                bind(&bound);
                hooks::cpu_threads()
            });
            Ok(caller.join().unwrap().to_string())
        });
        assert!(got.as_ref().is_none_or(|got| *got == expected.to_string()), "{case}: {got:?}");
    }
}

/// Gives a zero, and has no backward pass.
struct NoBackward;

impl CustomOp1 for NoBackward {
    fn name(&self) -> &'static str {
        "no-backward"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), 1.into()))
    }
}

#[test]
fn an_error_leaves_the_next_call_working() -> Result<()> {
    let layers = layers()?;
    let before = digest(&layers, 3)?;
    // The first of these fails inside the thread pool.
    assert!(ExpertWeights::quantize(&normal(1, &[2, 64, 32])?.log()?, Format::Q4_0).is_err());
    assert!(layers[0].forward(&normal(1, &[2, 255])?).is_err());
    assert!(softmax(&normal(1, &[1])?.broadcast_as((1 << 28, 1 << 28))?, 1).is_err());
    let (xs, routing) = (normal(1, &[2, 256])?, Router::top_k(2).route(&normal(1, &[3, 4])?)?);
    assert!(Softmax::new().mask(&xs).apply_in_place(&xs, 1).is_err());
    assert!(Router::top_k(257).route(&xs).is_err());
    let weights = layers[0].experts().weights(Projection::Up).expect("it has them");
    assert!(mul_mat_id(weights, &xs, routing.ids()).is_err());
    assert!(layers[0].experts().forward(&xs, &routing).is_err());
    assert!(load_balancing_loss(&[], None).is_err());
    assert!(router_z_loss(&[routing], Some(&xs)).is_err());
    // This pass fails after the softmax has handed its gradient to the variable.
    let xs = Var::from_tensor(&xs)?;
    assert!(backward(&Softmax::new().mask(&xs.apply_op1(NoBackward)?).apply(&xs, 1)?).is_err());
    assert_eq!(digest(&layers, 3)?, before);
    Ok(())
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
