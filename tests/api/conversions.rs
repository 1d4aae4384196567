//! Decoding and quantising, against the `gguf` package and ggml (`tests/fixtures/formats/make.py`).

use std::collections::HashMap;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Result, Tensor};
use candle_moe_ops::{ExpertWeights, Format};
use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};
use support::formats::{
    self, FORMATS, GGUF_ONLY, GROUPED, Group, block_len, clear_invalid_codes, stored_bytes,
    write_number,
};

use crate::inputs::{CPU, bits, floats, normal};

fn fixture() -> Result<HashMap<String, Tensor>> {
    candle_core::safetensors::load_buffer(
        include_bytes!("../fixtures/formats/formats.safetensors"),
        CPU,
    )
}

fn squared_error(weights: &Tensor, format: Format) -> Result<f64> {
    let rounded = ExpertWeights::quantize(weights, format)?.dequantize()?.to_dtype(DType::F64)?;
    (rounded - weights.to_dtype(DType::F64)?)?.sqr()?.sum_all()?.to_scalar()
}

#[test]
fn names_parse_in_any_case_and_print_in_lower_case() -> Result<()> {
    let names = "f32 f16 bf16 q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4 \
        iq1_s iq1_m iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s nvfp4 f8_e4m3 f8_g32 f8_g64 f8_g128 \
        int4_g32_f16_zero int4_g32_bf16_zero int4_g32_f32_zero int4_g32_bf16_bias int4_g32_f32_bias \
        int4_g64_f32_zero int4_g64_f16_bias int4_g64_bf16_bias int4_g64_f32_bias \
        int4_g128_f32_zero int4_g128_f32_bias \
        int8_g32_f32_zero int8_g32_f16_bias int8_g32_bf16_bias int8_g32_f32_bias \
        int8_g64_f32_bias int8_g128_f32_bias";
    assert_eq!(Vec::from_iter(formats::all().map(|format| format.to_string())).join(" "), names);
    for (format, name) in formats::all().zip(names.split(' ')) {
        assert_eq!(name.parse::<Format>()?, format);
        assert_eq!(name.to_uppercase().parse::<Format>()?, format);
    }
    assert_eq!("Iq4_Xs".parse::<Format>()?, Format::IQ4XS);
    assert_eq!(format!("{:>6}", Format::Q4K), "  q4_k");
    for unknown in ["", "q4", "q4_k_m", " f32", "q8_1"] {
        let message = unknown.parse::<Format>().unwrap_err().to_string();
        assert!(message.contains(&format!("{unknown:?}")), "{message}");
        assert!(message.contains(&names.replace(' ', ", ")), "{message}");
    }
    Ok(())
}

#[test]
fn random_blocks_decode_exactly_as_the_gguf_package_does() -> Result<()> {
    let fixture = fixture()?;
    for format in FORMATS.into_iter().chain(GGUF_ONLY) {
        let blocks = fixture[&format!("{format}.blocks")].to_vec1::<u8>()?;
        let expected = floats(&fixture[&format!("{format}.decoded")])?;
        let weights = ExpertWeights::from_bytes(&blocks, format, (1, 2, expected.len() / 2), CPU)?;
        let got = floats(&weights.dequantize()?)?;
        assert_eq!(got.len(), expected.len());
        for (index, (got, expected)) in got.into_iter().zip(expected).enumerate() {
            let same = got.to_bits() == expected.to_bits() || (got.is_nan() && expected.is_nan());
            assert!(same, "{format} weight {index}: got {got:e}, expected {expected:e}");
        }
    }
    Ok(())
}

/// Users may store these bytes, so their layout, as `Format` documents it, must never change.
#[test]
fn grouped_formats_have_their_documented_bytes() -> Result<()> {
    let (mut rng, fixture) = (StdRng::seed_from_u64(2), fixture()?);
    let float8 = floats(&fixture["f8_e4m3.decoded"])?;
    let float8: HashMap<u8, f32> =
        fixture["f8_e4m3.blocks"].to_vec1()?.into_iter().zip(float8).collect();
    for format in GROUPED {
        let group = Group::of(format).expect("the format is a grouped one");
        let (mut bytes, mut expected) = (Vec::new(), Vec::new());
        for (scale, bias) in [(0.375, -2.5), (-3.0, 0.125)] {
            let mut draw = || loop {
                let code = rng.random::<u8>() >> (8 - group.bits);
                if !formats::is_float8(format) || code & 127 != 127 {
                    return code;
                }
            };
            let (zero, codes) = (draw(), Vec::from_iter((0..group.len).map(|_| draw())));
            let mut header = vec![zero; group.header()];
            write_number(group.scale, scale, &mut header);
            if group.has_bias {
                write_number(group.scale, bias, &mut header[group.header() / 2..]);
            }
            bytes.extend(header);
            for run in codes.chunks(32) {
                match group.bits {
                    4 => bytes.extend((0..16).map(|j| run[j] | run[j + 16] << 4)),
                    _ => bytes.extend(run),
                }
            }
            expected.extend(codes.iter().map(|&code| match (group.has_zero, group.has_bias) {
                (true, _) => (f32::from(code) - f32::from(zero)) * scale,
                (_, true) => f32::from(code) * scale + bias,
                _ => float8[&code] * scale,
            }));
        }
        let weights = ExpertWeights::from_bytes(&bytes, format, (1, 1, expected.len()), CPU)?;
        assert_eq!(floats(&weights.dequantize()?)?, expected, "{format}");
    }
    Ok(())
}

#[test]
fn a_format_without_an_encoder_names_one_that_has() -> Result<()> {
    for format in formats::without_encoder() {
        for rows in [0, 2] {
            let weights = normal(1, &[1, rows, 256])?;
            let message = ExpertWeights::quantize(&weights, format).unwrap_err().to_string();
            let line = message.lines().next().unwrap_or_default();
            assert!(line.contains(&format!("quantize: {format} has no encoder")), "{message}");
            let named = line.rsplit(' ').nth(2).unwrap_or_default().parse()?;
            ExpertWeights::quantize(&weights, named)?;
        }
    }
    Ok(())
}

#[test]
fn fp8_codes_that_are_nan_are_refused() -> Result<()> {
    for format in formats::all().filter(|&format| formats::is_float8(format)) {
        for code in [0x7f, 0xff] {
            let mut bytes = vec![0; stored_bytes(format, 3 * 128)];
            *bytes.last_mut().expect("there are bytes") = code;
            let error = ExpertWeights::from_bytes(&bytes, format, (1, 3, 128), CPU).unwrap_err();
            assert!(error.to_string().contains("NaN"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn nvfp4_scales_that_are_nan_or_negative_are_refused() {
    for scale in [0x7f, 0x80, 0xfe] {
        let mut bytes = [0xff; 72];
        bytes[..4].fill(0x7e);
        bytes[36..40].copy_from_slice(&[0, 1, 2, scale]);
        assert!(ExpertWeights::from_bytes(&bytes[..36], Format::NVFP4, (1, 1, 64), CPU).is_ok());
        let error = ExpertWeights::from_bytes(&bytes, Format::NVFP4, (1, 2, 64), CPU).unwrap_err();
        assert!(error.to_string().contains("NVFP4 scales"), "{error}");
    }
}

#[test]
fn any_bytes_come_back_unchanged() -> Result<()> {
    let mut rng = StdRng::seed_from_u64(1);
    for format in formats::all() {
        for (experts, n, blocks) in
            [(1, 1, 1), (3, 17, 3), (2, 32, 2), (0, 4, 1), (2, 0, 1), (2, 4, 0)]
        {
            let dims = (experts, n, blocks * block_len(format));
            let mut bytes = vec![0; 1 + stored_bytes(format, experts * n * dims.2)];
            rng.fill_bytes(&mut bytes);
            clear_invalid_codes(format, &mut bytes[1..]);
            let unaligned = &bytes[1..];
            let weights = ExpertWeights::from_bytes(unaligned, format, dims, CPU)?;
            assert_eq!((weights.format(), weights.dims()), (format, dims));
            assert_eq!(weights.to_bytes()?, unaligned, "{format} {dims:?}");
            assert_eq!(weights.dequantize()?.dims3()?, dims);
        }
    }
    Ok(())
}

#[test]
fn squared_error_is_within_5_percent_of_ggmls() -> Result<()> {
    let fixture = fixture()?;
    for format in FORMATS {
        for kind in ["gaussian", "outliers", "uniform", "shifted", "small", "sparse"] {
            let ours = squared_error(&fixture[kind], format)?;
            let ggmls = fixture[&format!("{format}.error.{kind}")].to_scalar::<f64>()?;
            assert!(ours <= 1.05 * ggmls, "{format} on {kind} weights: {ours:e} against {ggmls:e}");
        }
    }
    Ok(())
}

#[test]
fn zeros_and_constants_survive_quantising() -> Result<()> {
    for format in FORMATS {
        assert_eq!(squared_error(&Tensor::zeros((1, 2, 256), DType::F32, CPU)?, format)?, 0.0);
        for value in [0.75f32, -3.0] {
            let error = squared_error(&Tensor::full(value, (1, 1, 256), CPU)?, format)?;
            assert!(
                error <= 1e-5 * 256.0 * f64::from(value * value),
                "{format} at {value}: {error:e}"
            );
        }
    }
    Ok(())
}

/// From subnormal to the largest f32, weights are refused, or come out no worse than zeros would.
#[test]
fn weights_of_any_size_are_rounded_sanely_or_refused() -> Result<()> {
    let unit = normal(1, &[1, 2, 256])?.to_dtype(DType::F64)?.clamp(-3.4, 3.4)?;
    for format in FORMATS {
        for exponent in -46..=38 {
            let weights = (&unit * 10f64.powi(exponent))?.to_dtype(DType::F32)?;
            let norm = weights.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar::<f64>()?;
            let limit = if exponent >= -5 { 0.1 } else { 1.0001 };
            match squared_error(&weights, format) {
                Ok(error) => {
                    assert!(error <= limit * norm, "{format} at 1e{exponent}: {}", error / norm)
                }
                Err(error) => {
                    let full_range = matches!(format, Format::F32 | Format::MXFP4);
                    assert!(exponent > 4 && !full_range, "{format} at 1e{exponent}: {error}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn quantize_takes_any_float_type_and_layout() -> Result<()> {
    // Eighths up to 4, which every float type holds.
    let weights = ((normal(2, &[3, 18, 32])? * 8.0)?.round()? / 8.0)?.clamp(-4f32, 4f32)?;
    let expected = ExpertWeights::quantize(&weights, Format::Q4_0)?;
    let transposed = weights.transpose(0, 2)?.contiguous()?.transpose(0, 2)?;
    let offset = Tensor::cat(&[&weights.ones_like()?, &weights], 0)?.narrow(0, 3, 3)?;
    let tracked = candle_core::Var::from_tensor(&weights)?.as_tensor().clone();
    let typed = [DType::F16, DType::BF16, DType::F64].map(|dtype| weights.to_dtype(dtype));
    for view in [transposed, offset, tracked].map(Ok).into_iter().chain(typed) {
        assert_eq!(
            ExpertWeights::quantize(&view?, Format::Q4_0)?.to_bytes()?,
            expected.to_bytes()?
        );
    }
    Ok(())
}

#[test]
fn quantize_expands_a_broadcast_view() -> Result<()> {
    let bytes = |weights: &Tensor| ExpertWeights::quantize(weights, Format::Q4_0)?.to_bytes();
    for dims in [[1, 18, 32], [3, 1, 32], [3, 18, 1]] {
        for dtype in [DType::F32, DType::BF16] {
            let view = normal(4, &dims)?.to_dtype(dtype)?.broadcast_as((3, 18, 32))?;
            assert_eq!(bytes(&view)?, bytes(&view.contiguous()?)?, "{dtype:?} {dims:?}");
        }
    }
    Ok(())
}

#[test]
fn qtensors_keep_their_bytes_and_values() -> Result<()> {
    use GgmlDType::*;
    let types = [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K];
    for (dtype, format) in types.into_iter().zip(FORMATS) {
        for (shape, dims) in [(&[2, 3, 256][..], (2, 3, 256)), (&[17, 256], (1, 17, 256))] {
            let qtensor = QTensor::quantize(&normal(3, shape)?, dtype)?;
            let weights = ExpertWeights::from_qtensor(&qtensor)?;
            assert_eq!((weights.format(), weights.dims()), (format, dims));
            assert_eq!(weights.to_bytes()?, *qtensor.data()?);
            assert_eq!(bits(&weights.dequantize()?)?, bits(&qtensor.dequantize(CPU)?)?, "{format}");
        }
    }
    Ok(())
}
