//! The orders in which a panel keeps some fields' bits, and their inverses. See [`Shuffle`].

use super::description::Shuffle;

/// The 28 bits of a word that hold signs.
const SEVENS: u32 = 0x0fff_ffff;

/// Moves bit `b` of a nibble to bit `8 * b`.
fn spread_nibble(bits: u32) -> u32 {
    ((bits & 15) * 0x0020_4081) & 0x0101_0101
}

fn gather_nibble(bits: u32) -> u32 {
    (bits & 0x0101_0101).wrapping_mul(0x1020_4080) >> 28
}

/// Moves bit `4 * w + b` to bit `8 * b + place(w)`.
fn spread(bits: u32, place: impl Fn(u32) -> u32) -> u32 {
    (0..8).fold(0, |out, w| out | spread_nibble(bits >> (4 * w)) << place(w))
}

fn gather(bits: u32, place: impl Fn(u32) -> u32) -> u32 {
    (0..8).fold(0, |out, w| out | gather_nibble(bits >> place(w)) << (4 * w))
}

fn sign_place(word: u32) -> u32 {
    4 * (word % 2) + word / 2
}

/// Seven signs, with an eighth that makes their parity even.
pub(super) fn with_parity(seven: u32) -> u32 {
    let seven = seven & 127;
    seven | (seven.count_ones() & 1) << 7
}

fn pack_sevens(word: u32) -> u32 {
    let signs = (0..4).fold(0, |out, g| out | with_parity(word >> (7 * g)) << (8 * g));
    // The running sum of the nibbles, whose last is zero by the parity.
    [4, 8, 16].into_iter().fold(spread(signs, sign_place), |x, by| x ^ x << by) | word & !SEVENS
}

fn unpack_sevens(word: u32) -> u32 {
    let signs = gather(word & SEVENS ^ word << 4, sign_place);
    (0..4).fold(word & !SEVENS, |out, g| out | (signs >> (8 * g) & 127) << (7 * g))
}

/// A unit's one or two words, in the panel's order.
#[inline(always)]
pub(super) fn to_panel(shuffle: Shuffle, unit: [u8; 8]) -> [u8; 8] {
    let [first, second]: [u32; 2] = bytemuck::cast(unit);
    bytemuck::cast(match shuffle {
        Shuffle::HighBits => [spread(first, |word| word), 0],
        Shuffle::Signs => [spread(first, sign_place), 0],
        Shuffle::SevenSigns => [pack_sevens(first), 0],
        Shuffle::BytesAndSigns => [first, pack_sevens(second)],
        Shuffle::IndicesAndSigns => {
            let (mut low, mut rest) = (0, 0);
            for (g, half) in [first, first >> 16, second, second >> 16].into_iter().enumerate() {
                low |= (half & 255) << (8 * g);
                rest |= (half >> 8 & 1) << (28 + g) | (half >> 9 & 127) << (7 * g);
            }
            [low, pack_sevens(rest)]
        }
    })
}

/// The inverse of [`to_panel`].
#[inline(always)]
pub(super) fn from_panel(shuffle: Shuffle, unit: [u8; 8]) -> [u8; 8] {
    let [first, second]: [u32; 2] = bytemuck::cast(unit);
    bytemuck::cast(match shuffle {
        Shuffle::HighBits => [gather(first, |word| word), 0],
        Shuffle::Signs => [gather(first, sign_place), 0],
        Shuffle::SevenSigns => [unpack_sevens(first), 0],
        Shuffle::BytesAndSigns => [first, unpack_sevens(second)],
        Shuffle::IndicesAndSigns => {
            let rest = unpack_sevens(second);
            let half = |g: u32| {
                first >> (8 * g) & 255 | (rest >> (28 + g) & 1) << 8 | (rest >> (7 * g) & 127) << 9
            };
            [half(0) | half(1) << 16, half(2) | half(3) << 16]
        }
    })
}
