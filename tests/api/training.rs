//! What a training loop relies on, beside the gradients' values, which the table checks.

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, CustomOp1, DType, Layout, Module, Result, Shape, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Format, MoeLayer, Projection, Router, mul_mat_id, softmax};
use candle_nn::{AdamW, Optimizer, SGD};

use crate::inputs::{
    CPU, bits, energy, floats, in_child, layer_of, normal, random_layer, random_weights, refused,
    variables,
};

#[test]
fn a_layer_sees_each_step_of_an_optimiser() -> Result<()> {
    let (variables, xs) = (variables()?, normal(2, &[16, 300])?);
    let (layer, mut optimiser) = (layer_of(&variables)?, SGD::new(variables.clone(), 0.5)?);
    let mut losses = Vec::new();
    for _ in 0..5 {
        let loss = layer.forward(&xs)?.sqr()?.mean_all()?;
        let gradients = loss.backward()?;
        let is_detached = |variable: &Var| gradients.get(variable).is_some_and(|g| !g.track_op());
        assert!(variables.iter().all(is_detached), "a gradient would keep the graph alive");
        optimiser.step(&gradients)?;
        losses.push(loss.to_scalar::<f32>()?);
    }
    assert!(losses.is_sorted_by(|a, b| a > b), "{losses:?}");
    let copies = variables.iter().map(|variable| variable.as_detached_tensor().copy());
    let copies = copies.collect::<Result<Vec<_>>>()?;
    let frozen = layer_of(&Vec::from_iter(&copies))?.forward(&xs)?;
    assert!(!frozen.track_op());
    assert!(
        floats(&(frozen - layer.forward(&xs)?)?)?.iter().all(|difference| difference.abs() < 1e-5)
    );
    Ok(())
}

#[test]
fn threads_may_run_backward_through_one_graph() -> Result<()> {
    let variables = variables()?;
    let ys = layer_of(&variables)?.forward(&normal(2, &[16, 300])?)?;
    let gradients = |seed: u64| -> Result<Vec<Vec<u32>>> {
        let store = (&ys * normal(seed, ys.dims())?)?.backward()?;
        variables.iter().map(|variable| bits(store.get(variable).expect("a gradient"))).collect()
    };
    let expected = (0..4).map(gradients).collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        for (seed, expected) in (0..).zip(&expected) {
            scope.spawn(move || {
                (0..10).for_each(|_| assert!(gradients(seed).unwrap() == *expected))
            });
        }
    });
    Ok(())
}

/// The input reaches two of this crate's ops and one of candle's, and the layer runs twice.
#[test]
fn the_crates_backward_gives_candles_gradients() -> Result<()> {
    let mut variables = variables()?;
    let (layer, xs) = (layer_of(&variables)?, Var::from_tensor(&normal(2, &[16, 300])?)?);
    let loss = layer.forward(&(layer.forward(&xs)? + xs.as_tensor())?)?.sqr()?.sum_all()?;
    variables.push(xs);
    let (ours, candles) = (candle_moe_ops::backward(&loss)?, loss.backward()?);
    for variable in &variables {
        let [ours, candles] =
            [&ours, &candles].map(|store| store.get(variable).expect("a gradient"));
        assert!(energy(&(ours - candles)?)? < 1e-12 * energy(candles)?);
    }
    Ok(())
}

/// Computes a softmax again in its backward, as activation checkpointing does.
struct Checkpoint;

impl CustomOp1 for Checkpoint {
    fn name(&self) -> &'static str {
        "checkpoint"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.5; 2]), 2.into()))
    }

    fn bwd(&self, xs: &Tensor, _: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        let xs = Var::from_tensor(&xs.detach())?;
        Ok((softmax(&xs, 0)? * grad)?.backward()?.remove(&xs))
    }
}

#[test]
fn a_backward_pass_inside_the_crates_keeps_its_gradients() -> Result<()> {
    let xs = Var::new(&[0f32, 0.], CPU)?;
    let store = candle_moe_ops::backward(&xs.apply_op1(Checkpoint)?.get(0)?)?;
    assert_eq!(floats(store.get(&xs).expect("a gradient"))?, [0.25, -0.25]);
    Ok(())
}

#[test]
fn an_adapter_of_zeros_changes_nothing_and_a_second_replaces_the_first() -> Result<()> {
    let (layer, xs) = (random_layer(Format::Q4K)?, normal(1, &[3, 700, 256])?);
    let (a, b) = (normal(2, &[4, 2, 256])?, normal(3, &[4, 256, 2])?);
    let (expected, adapted) = (layer.forward(&xs)?, layer.adapter(Projection::Down, &a, &b, 1.0)?);
    let error = |layer: &MoeLayer| {
        Result::Ok(energy(&(layer.forward(&xs)? - &expected)?)? / energy(&expected)?)
    };
    assert!(error(&adapted)? > 1e-3);
    assert!(error(&adapted.adapter(Projection::Down, &a, &b.zeros_like()?, 1.0)?)? < 1e-10);
    Ok(())
}

type Backward = fn(&Tensor) -> Result<GradStore>;
const BACKWARDS: [Backward; 2] = [Tensor::backward, candle_moe_ops::backward];

/// The backward pass of `loss` plus a penalty on its gradient for `variable`.
fn penalised(backward: Backward, loss: &Tensor, variable: &Tensor) -> Result<GradStore> {
    let store = backward(loss)?;
    backward(&(store.get(variable).expect("a gradient").sqr()?.sum_all()? + loss)?)
}

#[test]
fn a_penalty_on_an_inputs_gradient_is_an_error_unless_it_is_detached() -> Result<()> {
    let (layer, xs) = (random_layer(Format::Q8_0)?, Var::from_tensor(&normal(1, &[3, 256])?)?);
    let (weights, ids) =
        (random_weights(1, Format::F16, (1, 4, 256))?, Tensor::new(&[[0u32]; 3], CPU)?);
    let routing = layer.route(&xs.detach())?;
    // Only the crate's own pass can follow a gradient through candle's ops.
    for (input, backwards) in
        [(xs.as_tensor().clone(), &BACKWARDS[..]), (xs.affine(2.0, 0.0)?, &BACKWARDS[1..])]
    {
        for (op, ys) in [
            ("softmax", softmax(&input, 1)?),
            ("router", Router::top_k(2).route(&input)?.weights().clone()),
            ("mul_mat_id", mul_mat_id(&weights, &input, &ids)?),
            ("Experts", layer.experts().forward(&input, &routing)?),
        ] {
            let loss = ys.sqr()?.sum_all()?;
            for backward in backwards {
                refused(penalised(*backward, &loss, &xs), &[op, "second derivative", "detach"]);
                let constant = backward(&loss)?.get(&xs).expect("a gradient").detach();
                backward(&(constant.sqr()?.sum_all()? + &loss)?)?;
            }
        }
    }
    Ok(())
}

#[test]
fn weights_that_are_computed_from_an_input_do_not_hide_a_penalty() -> Result<()> {
    let (xs, ids) = (Var::from_tensor(&normal(1, &[3, 8])?)?, Tensor::new(&[[0u32]; 3], CPU)?);
    let loss = |weights: Tensor, rows: &Tensor| {
        mul_mat_id(&ExpertWeights::from_tensor(&weights)?, rows, &ids)?.sqr()?.sum_all()
    };
    let attention = loss(xs.tanh()?.unsqueeze(0)?, &xs.affine(2.0, 0.0)?)?;
    refused(penalised(BACKWARDS[1], &attention, &xs), &["mul_mat_id", "second derivative"]);
    let gram = loss(xs.unsqueeze(0)?, &xs)?;
    for backward in BACKWARDS {
        refused(penalised(backward, &gram, &xs), &["mul_mat_id", "second derivative"]);
    }

    let view = xs.unsqueeze(0)?.narrow(1, 1, 2)?;
    for weights in [view.to_dtype(DType::BF16)?, view] {
        let gradients = BACKWARDS[1](&loss(weights, &normal(2, &[3, 8])?)?)?;
        BACKWARDS[1](&gradients.get(&xs).expect("a gradient").sqr()?.sum_all()?)?;
    }
    Ok(())
}

#[test]
fn a_penalty_on_a_gradient_that_came_through_no_op_of_ours_is_left_to_candle() -> Result<()> {
    let (xs, head) = (Var::new(&[0f32, 0.], CPU)?, Var::new(&[1f32, 3.], CPU)?);
    let loss = (softmax(&xs, 0)? * head.as_tensor())?.sum_all()?;
    for backward in BACKWARDS {
        assert_eq!(
            floats(penalised(backward, &loss, &head)?.get(&xs).expect("a gradient"))?,
            [-0.5, 0.5]
        );
    }
    Ok(())
}

#[test]
fn any_second_derivative_is_an_error_if_candle_records_the_pass() {
    in_child(&[("CANDLE_GRAD_DO_NOT_DETACH", "1")], || {
        let (variables, xs) = (variables()?, Var::from_tensor(&normal(1, &[2, 300])?)?);
        let loss = layer_of(&variables)?.forward(&xs.affine(2.0, 0.0)?)?.sqr()?.sum_all()?;
        for backward in BACKWARDS {
            for variable in variables.iter().chain([&xs]) {
                refused(penalised(backward, &loss, variable), &["second derivative"]);
            }
        }
        Ok(String::new())
    });
}

#[test]
fn guarded_gradients_can_be_summed_clipped_and_applied() -> Result<()> {
    for backward in BACKWARDS {
        let (weights, xs) = (variables()?, Var::from_tensor(&normal(2, &[16, 300])?)?);
        let (layer, all) =
            (layer_of(&weights)?, [&weights[..], std::slice::from_ref(&xs)].concat());
        let loss = || layer.forward(&(layer.forward(&xs)? + xs.as_tensor())?)?.sqr()?.mean_all();
        let (mut optimiser, mut losses) = (AdamW::new_lr(all.clone(), 1e-3)?, Vec::new());
        for _ in 0..3 {
            let mut sums = backward(&loss()?)?;
            let is_plain = |weights: &Var| sums.get(weights).is_some_and(|g| !g.track_op());
            assert!(weights.iter().all(is_plain), "a sum of these would hold every term");
            let nodes = sums.get(&xs).expect("a gradient").sorted_nodes();
            assert!(nodes.iter().all(|node| all.iter().all(|each| each.id() != node.id())));
            sums.extend(backward(&loss()?)?)?;
            for variable in &all {
                let sum = sums.remove(variable).expect("a gradient");
                sums.insert(variable, sum.broadcast_div(&sum.sqr()?.sum_all()?.sqrt()?)?);
            }
            optimiser.step(&sums)?;
            optimiser.step(&backward(&loss()?)?)?;
            losses.push(loss()?.to_scalar::<f32>()?);
        }
        assert!(losses.is_sorted_by(|a, b| a > b), "{losses:?}");
    }
    Ok(())
}
