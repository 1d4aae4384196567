//! FP8 weights and their scales, by each way in.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_moe_ops::{Checkpoint, Format, Projection};
use serde_json::json;

use crate::fixture::*;

const MATRIX: &str = "experts.0.up_proj.weight";

fn scale_names(fixture: &Fixture) -> Vec<String> {
    fixture.tensors.keys().filter(|name| name.ends_with("_scale_inv")).cloned().collect()
}

/// The fixture under `scale_fmt: ue8m0`, with every scale set to `value` in `dtype`.
fn with_scales(value: f64, dtype: DType) -> Result<Fixture> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    fixture.config["quantization_config"]["scale_fmt"] = json!("ue8m0");
    for name in scale_names(&fixture) {
        let dims = fixture.tensors[&name].dims().to_vec();
        let scales = match dtype {
            DType::F8E8M0 => Tensor::from_raw_buffer(
                &vec![value as u8; dims.iter().product()],
                dtype,
                &dims,
                CPU,
            )?,
            _ => Tensor::full(value, dims, CPU)?.to_dtype(dtype)?,
        };
        fixture.tensors.insert(name, scales);
    }
    Ok(fixture)
}

/// Asserts that each of `layers` holds the codes times `factor`.
fn check_factor(
    fixture: &Fixture,
    layers: impl IntoIterator<Item = candle_core::Result<candle_moe_ops::MoeLayer>>,
    factor: f64,
) -> Result<()> {
    let expected = (fixture.tensors[&fixture.name(MATRIX)].to_dtype(DType::F32)? * factor)?;
    for layer in layers {
        let up = layer?.experts().weights(Projection::Up).unwrap().dequantize()?;
        assert_close(&up.get(0)?, &expected, 0.0)?;
    }
    Ok(())
}

#[test]
fn a_scale_in_a_byte_is_an_exponent_and_a_float_is_a_factor() -> Result<()> {
    for (value, dtype) in [(125.0, DType::U8), (0.25, DType::F32), (0.25, DType::BF16)] {
        let fixture = with_scales(value, dtype)?;
        check_factor(&fixture, fixture.every_way()?, 0.25)?;
    }
    for factor in [1.0, 64.0] {
        let fixture = with_scales(factor, DType::F32)?;
        check_factor(&fixture, fixture.every_way()?, factor)?;
    }
    // A file has the type, so there no float is an exponent, and bytes need no key.
    let fixture = with_scales(128.0, DType::F32)?;
    check_factor(&fixture, [fixture.read()], 128.0)?;
    let mut fixture = with_scales(125.0, DType::U8)?;
    fixture.config["quantization_config"]["scale_fmt"] = json!(null);
    check_factor(&fixture, [fixture.read()], 0.25)?;
    assert_refused(with_scales(255.0, DType::U8)?.read(), &["weight_scale_inv", "NaN"]);
    Ok(())
}

#[test]
fn a_scale_may_be_stored_as_e8m0() -> Result<()> {
    let fixture = with_scales(125.0, DType::F8E8M0)?;
    check_factor(&fixture, [fixture.load()], 0.25)?;

    // candle cannot save that type, so the header of a file of bytes is changed.
    let folder = with_scales(125.0, DType::U8)?.save()?;
    let path = folder.path().join("model.safetensors");
    crate::folders::change_header(&path, |header| header.replace("\"U8\"", "\"F8_E8M0\""))?;
    let vb =
        candle_nn::VarBuilder::from_buffered_safetensors(std::fs::read(path)?, DType::F32, CPU)?;
    let layers = [
        candle_moe_ops::MoeLayer::load(&fixture.config()?, vb.pp(&fixture.prefix)),
        Checkpoint::open(&folder)?.moe_layer(LAYER, CPU).map(Option::unwrap),
    ];
    check_factor(&fixture, layers, 0.25)
}

#[test]
fn every_code_has_candles_value() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    fixture.config["quantization_config"]["weight_block_size"] = json!([16, 16]);
    let codes = Tensor::from_raw_buffer(&Vec::from_iter(0..=255), DType::F8E4M3, &[16, 16], CPU)?;
    fixture.tensors.insert("all".into(), codes.clone());
    fixture.tensors.insert("all_scale_inv".into(), Tensor::new(&[[3f32]], CPU)?);
    let got = Checkpoint::open(fixture.save()?)?.tensor("all", CPU)?;
    assert_eq!((got.dtype(), got.dims()), (DType::F32, codes.dims()));
    for (got, code) in values(&got)?.into_iter().zip(values(&codes.to_dtype(DType::F32)?)?) {
        assert!(got == 3.0 * code || (got.is_nan() && code.is_nan()), "{got} for {code}");
    }
    Ok(())
}

#[test]
fn a_router_in_fp8_needs_its_scale_too() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    let weight = fixture.take("gate.weight").to_dtype(DType::F32)?;
    fixture.put("gate.weight", weight.to_dtype(DType::F8E4M3)?);
    fixture.assert_always_refused(&["gate.weight"])
}

#[test]
fn a_missing_scale_is_refused_however_the_matrix_starts() -> Result<()> {
    let mut fixture = Fixture::open("mixtral")?;
    fixture.config["intermediate_size"] = json!(512);
    fixture.config["quantization_config"] = json!({"quant_method": "fp8"});
    for expert in 0..6 {
        for (leaf, dims) in [("w1", [512, 16]), ("w3", [512, 16]), ("w2", [16, 512])] {
            let codes = random(0, &[4096])?.pad_with_zeros(0, 4096, 0)?.reshape(&dims[..])?;
            let name = format!("experts.{expert}.{leaf}.weight");
            fixture.put(&name, codes.to_dtype(DType::F8E4M3)?);
            fixture.put(&format!("{name}_scale_inv"), random(1, &dims.map(|n| n.div_ceil(128)))?);
        }
    }
    for layer in fixture.every_way()? {
        layer?;
    }
    fixture.take("experts.3.w3.weight_scale_inv");
    fixture.assert_always_refused(&["missing", "experts.3.w3.weight_scale_inv"])
}

#[test]
fn a_checkpoint_refuses_fp8_that_has_neither_scales_nor_config() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    fixture.config["quantization_config"] = json!(null);
    fixture.tensors.retain(|name, _| !name.ends_with("_scale_inv"));
    let checkpoint = Checkpoint::open(fixture.save()?)?;
    let (name, words) = (fixture.name(MATRIX), &["weight_scale_inv", "FP8"]);
    assert_refused(checkpoint.moe_layer(LAYER, CPU), words);
    assert_refused(checkpoint.tensor(&name, CPU), words);
    assert_refused(checkpoint.weights(&name, CPU), words);

    let mut fixture = Fixture::open("mixtral")?;
    let router = fixture.take("gate.weight").to_dtype(DType::F8E4M3)?;
    fixture.put("gate.weight", router);
    assert_refused(fixture.read(), &["gate.weight", "F8E4M3"]);
    Ok(())
}

#[test]
fn a_checkpoint_tells_floats_from_fp8_by_their_type() -> Result<()> {
    let mut fixture = Fixture::open("deepseek_v3_fp8")?;
    let floats = fixture.take(MATRIX).to_dtype(DType::F32)?;
    fixture.put(MATRIX, floats);
    assert_refused(fixture.read(), &[MATRIX, "_scale_inv", "F32"]);
    fixture.take(&format!("{MATRIX}_scale_inv"));
    check_factor(&fixture, [fixture.read()], 1.0)
}

#[test]
fn fp8_takes_the_chosen_type() -> Result<()> {
    let fixture = Fixture::open("deepseek_v3_fp8")?;
    let half = fixture.read_with(Checkpoint::options().dtype(DType::F16))?;
    assert_eq!(half.experts().weights(Projection::Down).unwrap().format(), Format::F16);
    assert_close(&half.forward(fixture.xs())?, &fixture.outputs["ys"], 1e-5)
}
