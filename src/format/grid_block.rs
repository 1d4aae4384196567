//! The reference decoder of the IQ1, IQ2 and IQ3 formats, from GGUF's byte layout.

use half::f16;

use super::Format;
use super::description::Grid;
use super::shuffle::with_parity;

/// Decodes one block of 256 weights.
pub(super) fn decode(format: Format, grid: &Grid, block: &[u8], out: &mut [f32]) {
    let byte = |at: usize| u32::from(block[at]);
    let half = |at: usize| byte(at) | byte(at + 1) << 8;
    let word = |at: usize| half(at) | half(at + 2) << 16;
    let nibble = |at: usize, index: usize| byte(at + index / 2) >> (4 * (index % 2)) & 15;
    let bits = match format {
        Format::IQ1M => (0..4).fold(0, |bits, i| bits | half(48 + 2 * i) >> 12 << (4 * i)),
        _ => half(0),
    };
    let unit = f16::from_bits(bits as u16).to_f32() * grid.unit;
    let entry = |index: u32| grid.entries[index as usize];
    let two_entries = |index: &dyn Fn(usize) -> u32, eight: usize| {
        entry(index(2 * eight)) | entry(index(2 * eight + 1)) << 4
    };
    let raised = |codes: u32, lowered: u32| codes + (!lowered & 1) * 0x1111_1111;
    for (eight, out) in out.chunks_exact_mut(8).enumerate() {
        let (run, place) = (eight / 4, eight % 4);
        let (codes, signs, scale) = match format {
            Format::IQ1S => {
                let high = half(34 + 2 * run);
                let codes = entry(byte(2 + eight) | (high >> (3 * place) & 7) << 8);
                (raised(codes, high >> 15), 0, high >> 12 & 7)
            }
            Format::IQ1M => {
                let high = nibble(32, eight);
                let scale = half(48 + 2 * (eight / 8)) >> (3 * (eight / 2 % 4)) & 7;
                (raised(entry(byte(eight) | (high & 7) << 8), high >> 3), 0, scale)
            }
            Format::IQ2XXS => {
                let rest = word(6 + 8 * run);
                (entry(byte(2 + 8 * run + place)), with_parity(rest >> (7 * place)), rest >> 28)
            }
            Format::IQ2XS => {
                let both = half(2 + 2 * eight);
                (entry(both & 511), with_parity(both >> 9), nibble(66, eight / 2))
            }
            Format::IQ2S => {
                let index = byte(2 + eight) | (byte(66 + run) >> (2 * place) & 3) << 8;
                (entry(index), byte(34 + eight), nibble(74, eight / 2))
            }
            Format::IQ3XXS => {
                let rest = word(66 + 4 * run);
                (two_entries(&|i| byte(2 + i), eight), with_parity(rest >> (7 * place)), rest >> 28)
            }
            Format::IQ3S => {
                let index = |i: usize| byte(2 + i) | (byte(66 + i / 8) >> (i % 8) & 1) << 8;
                (two_entries(&index, eight), byte(74 + eight), nibble(106, run))
            }
            _ => unreachable!("{format} has no grid"),
        };
        for (j, out) in out.iter_mut().enumerate() {
            let code = codes >> (8 * (j % 4) + 4 * (j / 4)) & 15 | (signs >> j & 1) << 3;
            *out = unit * (2 * scale + 1) as f32 * f32::from(grid.levels[code as usize]);
        }
    }
}
