//! Sizes past 32 bits. They take up to 9 GiB, so they run only with `--ignored`.

use candle_core::{DType, Result, Tensor, Var};
use candle_moe_ops::{ExpertWeights, Experts, Format, Routing, Softmax, mul_mat_id, softmax};
use half::bf16;
use rand::{SeedableRng, rngs::StdRng};
use support::formats::{random_blocks, stored_bytes};

use crate::inputs::{CPU, bits, floats, normal};

/// Side by side, they would add up.
static ONE_AT_A_TIME: std::sync::Mutex<()> = std::sync::Mutex::new(());

#[test]
#[ignore = "takes 9 GiB of memory"]
fn weights_past_4_gib() -> Result<()> {
    const SIDE: usize = 1024;
    let _turn = ONE_AT_A_TIME.lock();
    for format in [Format::BF16, Format::Q8_0] {
        // Zeros but for the last matrix, which starts past 4 GiB.
        let matrix = random_blocks(&mut StdRng::seed_from_u64(1), format, SIDE * SIDE);
        let last = (4 << 30) / matrix.len() + 1;
        let mut blocks = vec![0; stored_bytes(format, (last + 1) * SIDE * SIDE)];
        blocks[last * matrix.len()..].copy_from_slice(&matrix);
        let all = ExpertWeights::from_bytes(&blocks, format, (last + 1, SIDE, SIDE), CPU)?;
        drop(blocks);
        assert!(all.narrow(last, 1)?.to_bytes()? == matrix);

        let alone = ExpertWeights::from_bytes(&matrix, format, (1, SIDE, SIDE), CPU)?;
        let results = |weights: &ExpertWeights, id: usize, tokens: usize| {
            let (xs, ids) =
                (normal(2, &[tokens, SIDE])?, Tensor::full(id as u32, (tokens, 1), CPU)?);
            let routing = Routing::new(normal(3, &[tokens, 1])?, ids.clone())?;
            let experts = Experts::new(weights.clone(), weights.clone(), weights.clone())?;
            let tracked = Var::from_tensor(&xs)?;
            let gradients = mul_mat_id(weights, &tracked, &ids)?.backward()?;
            Result::Ok([
                bits(&mul_mat_id(weights, &xs, &ids)?)?,
                bits(&experts.forward(&xs, &routing)?)?,
                bits(gradients.get(&tracked).expect("a gradient"))?,
            ])
        };
        for tokens in [1, 20] {
            let expected = results(&alone, 0, tokens)?;
            assert!(expected.iter().all(|result| result.iter().any(|&bits| bits != 0)));
            assert!(results(&all, last, tokens)? == expected, "{format}, {tokens} tokens");
        }
    }
    Ok(())
}

#[test]
#[ignore = "takes 9 GiB of memory"]
fn softmax_past_2_to_the_31_elements() -> Result<()> {
    const WIDTH: usize = 4096;
    const ROWS: usize = (1 << 31) / WIDTH + 2;
    let _turn = ONE_AT_A_TIME.lock();
    let tail = (normal(1, &[WIDTH])? + 20.0)?.to_dtype(DType::BF16)?;
    let mut entries = vec![bf16::ZERO; ROWS * WIDTH];
    entries[(ROWS - 1) * WIDTH..].copy_from_slice(&tail.to_vec1()?);
    let xs = Tensor::from_vec(entries, (ROWS, WIDTH), CPU)?;

    // As one row.
    let ys = softmax(&xs.flatten_all()?, 0)?.reshape((ROWS, WIDTH))?;
    let weights = Vec::from_iter(floats(&tail)?.into_iter().map(|x| f64::from(x).exp()));
    let total = ((ROWS - 1) * WIDTH) as f64 + weights.iter().sum::<f64>();
    for (row, weights) in [(0, vec![1.0; WIDTH]), (ROWS - 2, vec![1.0; WIDTH]), (ROWS - 1, weights)]
    {
        for (got, weight) in floats(&ys.get(row)?)?.into_iter().zip(weights) {
            assert!((f64::from(got) * total / weight - 1.0).abs() < 4e-3, "row {row}: {got}");
        }
    }
    drop(ys);

    // As many rows, in place.
    Softmax::new().apply_in_place(&xs, 1)?;
    assert_eq!(bits(&xs.get(ROWS - 1)?)?, bits(&softmax(&tail, 0)?)?);
    for row in [0, ROWS - 2] {
        assert_eq!(floats(&xs.get(row)?)?, [1.0 / WIDTH as f32; WIDTH]);
    }
    Ok(())
}
