//! The auxiliary losses, against transformers' from `tests/fixtures/losses/make.py`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor, Var};
use candle_moe_ops::{Router, Routing, load_balancing_loss, router_z_loss};
use support::compare::{exactly, nmse, shape_and_type, values};

use super::Case;
use crate::backend::Backend;

pub fn cases() -> Vec<Vec<Case>> {
    vec![cases![Nothing; transformers, padding, types_and_layouts, biased_picks, no_tokens, errors]]
}

type Loss = fn(&[Routing], Option<&Tensor>) -> candle_core::Result<Tensor>;
const LOSSES: [(&str, Loss); 2] = [("balance", load_balancing_loss), ("z", router_z_loss)];

fn fixture() -> Result<HashMap<String, Tensor>> {
    let file = include_bytes!("../../fixtures/losses/losses.safetensors");
    Ok(candle_core::safetensors::load_buffer(file, &Device::Cpu)?)
}

/// A routing for each layer of `logits` `[layers, .., E]`.
fn routings(logits: &Tensor) -> Result<Vec<Routing>> {
    (0..logits.dim(0)?).map(|layer| Ok(Router::top_k(3).route(&logits.get(layer)?)?)).collect()
}

/// Checks both losses of `logits`, and their gradients, against the fixture's.
fn check(backend: &Backend, logits: &Tensor, mask: Option<&Tensor>) -> Result<()> {
    let (all, logits) = (fixture()?, Var::from_tensor(&backend.put(logits)?)?);
    let mask = mask.map(|mask| backend.put(mask)).transpose()?;
    for (name, loss) in LOSSES {
        let name = format!("{name}{}", if mask.is_some() { "_masked" } else { "" });
        let loss = loss(&routings(&logits)?, mask.as_ref())?;
        shape_and_type(&loss, &[], DType::F32)?;
        nmse(&loss, &values(&all[&name])?, 1e-11).context(name.clone())?;
        let (gradients, name) = (loss.backward()?, format!("{name}.gradient"));
        let gradient = gradients.get(&logits).context("no gradient")?;
        nmse(&gradient.flatten_all()?, &values(&all[&name])?, 1e-10).context(name)?;
    }
    Ok(())
}

fn transformers(backend: &Backend) -> Result<()> {
    let all = fixture()?;
    check(backend, &all["logits"], None)?;
    check(backend, &all["logits"], Some(&all["mask"]))
}

/// Padding may hold NaN, and its mask may have any type and shape.
fn padding(backend: &Backend) -> Result<()> {
    let all = fixture()?;
    let (logits, mask) = (&all["logits"], &all["mask"]);
    let kept = mask.unsqueeze(2)?.broadcast_as(logits.shape())?;
    let logits = kept.where_cond(logits, &(logits * f64::NAN)?)?;
    for dtype in [DType::U8, DType::U32, DType::F32] {
        check(backend, &logits, Some(&mask.flatten_all()?.to_dtype(dtype)?))?;
    }
    Ok(())
}

/// Half-precision and strided logits give the loss of their values.
fn types_and_layouts(backend: &Backend) -> Result<()> {
    let logits = fixture()?["logits"].to_dtype(DType::BF16)?;
    let plain = routings(&backend.put(&logits.to_dtype(DType::F32)?)?)?;
    let strided = routings(&backend.put(&logits.t()?.contiguous()?)?.t()?)?;
    LOSSES.into_iter().try_for_each(|(name, loss)| {
        nmse(&loss(&strided, None)?, &values(&loss(&plain, None)?)?, 1e-12).context(name)
    })
}

/// The bias sends the token to the expert of probability 1/4, so the loss is 2 × 1 × 1/4.
fn biased_picks(backend: &Backend) -> Result<()> {
    let row = |values: [f32; 2]| backend.put(&Tensor::new(&values, &Device::Cpu)?);
    let routing = Router::top_k(1).selection_bias(&row([0., 1.])?).route(&row([3f32.ln(), 0.])?)?;
    nmse(&load_balancing_loss(&[routing], None)?, &[0.5], 1e-11)
}

fn no_tokens(backend: &Backend) -> Result<()> {
    let all = fixture()?;
    let (layers, padding) = (routings(&backend.put(&all["logits"])?)?, all["mask"].zeros_like()?);
    let empty = Router::top_k(3).route(&Tensor::zeros((0, 12), DType::F32, &backend.device)?)?;
    for (_, loss) in LOSSES {
        exactly(&loss(&layers, Some(&backend.put(&padding)?))?, &[0.0])?;
        exactly(&loss(std::slice::from_ref(&empty), None)?, &[0.0])?;
    }
    Ok(())
}

fn errors(backend: &Backend) -> Result<()> {
    let refused = |result: candle_core::Result<Tensor>, words: &str| {
        let message = result.err().context(format!("no error for {words}"))?.to_string();
        ensure!(message.contains(words) && message.contains("_loss: "), "{message}");
        Ok(())
    };
    let zeros = |dims: &[usize]| Tensor::zeros(dims, DType::F32, &backend.device);
    let route = |experts| Router::top_k(1).route(&zeros(&[5, experts])?);
    let custom = [Routing::new(zeros(&[5, 1])?, route(4)?.ids().clone())?];
    for (_, loss) in LOSSES {
        refused(loss(&[], None), "at least one layer")?;
        refused(loss(&custom, None), "no logits")?;
        refused(loss(&[route(4)?], Some(&zeros(&[2, 3])?)), "5 tokens, got shape [2, 3]")?;
    }
    refused(load_balancing_loss(&[route(4)?, route(6)?], None), "4 experts in every layer, got 6")
}
