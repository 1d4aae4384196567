//! What each op means, in plain f64 loops over row-major values.

use candle_moe_ops::{Activation, GroupScore, NonFinite, Scoring};

const INF: f64 = f64::INFINITY;

fn max(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(-INF, f64::max)
}

/// `ln softmax(logits)`, for logits that may be infinite or NaN.
fn log_shares(logits: &[f64], policy: NonFinite) -> Vec<f64> {
    let is_wild = |x: f64| x.is_nan() || x == INF;
    let wild = logits.iter().filter(|&&x| is_wild(x)).count();
    let top = max(logits.iter().copied());
    let log_sum = logits.iter().map(|x| (x - top).exp()).sum::<f64>().ln();
    let share = |&x: &f64| match policy {
        _ if wild == 0 && top > -INF => x - top - log_sum,
        NonFinite::Saturate if is_wild(x) => -(wild as f64).ln(),
        NonFinite::Saturate => -INF,
        _ => f64::NAN,
    };
    logits.iter().map(share).collect()
}

/// Exactly 0 only for `-inf`, so that a comparison can tell exclusion from underflow.
pub fn exp(log: f64) -> f64 {
    if log.is_finite() { log.exp().max(f64::MIN_POSITIVE) } else { log.exp() }
}

#[derive(Clone, Debug, Default)]
pub struct Softmax {
    pub scale: Option<f64>,
    pub softcap: Option<f64>,
    pub valid_len: Option<usize>,
    pub non_finite: NonFinite,
    pub causal: bool,
    /// One for each head, which a backend is given as F32.
    pub slopes: Option<Vec<f64>>,
    pub sinks: Option<Vec<f64>>,
}

impl Softmax {
    /// The logarithm of the softmax of `xs` `dims` along `dim`. `mask` has the same shape.
    /// Logits are rounded to f32 after each step, unless `wide`.
    pub fn log(
        &self,
        xs: &[f64],
        mask: &[f64],
        dims: &[usize],
        dim: usize,
        wide: bool,
    ) -> Vec<f64> {
        let round = |x: f64| if wide { x } else { f64::from(x as f32) };
        let (len, inner) = (dims[dim], dims[dim + 1..].iter().product::<usize>());
        let queries = dims[dims.len().saturating_sub(2)];
        let mut out = vec![0.0; xs.len()];
        for row in 0..xs.len().checked_div(len).unwrap_or(0) {
            let at = |key: usize| (row / inner * len + key) * inner + row % inner;
            let of_head =
                |values: &Vec<f64>| f64::from(values[row / queries % values.len()] as f32);
            let position = (len + row % queries) as f64 - queries as f64;
            let logit = |key: usize| {
                let (x, mask) = (xs[at(key)], round(mask[at(key)]));
                let padding = key >= self.valid_len.unwrap_or(len);
                if x == -INF || mask == -INF || padding || (self.causal && key as f64 > position) {
                    return -INF;
                }
                let x = round(x * round(self.scale.unwrap_or(1.0)));
                let x = self.softcap.map_or(x, |cap| round(cap * (x / cap).tanh()));
                let slope = self.slopes.as_ref().map_or(0.0, of_head);
                round(round(x + mask) - round(slope * (position - key as f64).abs()))
            };
            let logits: Vec<_> =
                (0..len).map(logit).chain(self.sinks.iter().map(of_head)).collect();
            for (key, &share) in log_shares(&logits, self.non_finite)[..len].iter().enumerate() {
                out[at(key)] = share;
            }
        }
        out
    }
}

#[derive(Clone, Debug)]
pub struct Router {
    pub k: usize,
    pub scoring: Scoring,
    pub renormalize: bool,
    pub bias: Option<Vec<f64>>,
    pub groups: Option<(usize, usize, GroupScore)>,
    pub scale: f64,
    /// Its jitter.
    pub sparsemixer: Option<f64>,
}

pub struct Picks {
    pub ids: Vec<usize>,
    pub weights: Vec<f64>,
    /// Scores within their error bound could give other ids.
    pub too_close: bool,
}

/// Something to rank by, and the error that it may have in f32.
#[derive(Clone, Copy)]
struct Key {
    value: f64,
    slack: f64,
}

/// `among` from best to worst, with a tie going to the earlier.
fn ranked(keys: &[Key], mut among: Vec<usize>) -> Vec<usize> {
    among.sort_by(|&a, &b| keys[b].value.partial_cmp(&keys[a].value).expect("no key is NaN"));
    among
}

/// Whether f32 might swap the entry at `place` in `order` with the next.
fn may_swap(keys: &[Key], order: &[usize], place: usize) -> bool {
    order.get(place + 1).is_some_and(|&next| {
        let (a, b) = (keys[order[place]], keys[next]);
        a.value != b.value && a.value - b.value < a.slack + b.slack
    })
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The standard normal distribution function, to 12 digits.
pub fn normal_share(x: f64) -> f64 {
    let (a, density) = (x.abs(), (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt());
    // A series near zero, and Laplace's continued fraction beyond.
    let tail = match a < 3.0 {
        true => {
            0.5 - density * (1..40).rev().fold(a, |sum, n| a + sum * a * a / f64::from(2 * n + 1))
        }
        false => density / (1..60).rev().fold(a, |rest, n| a + f64::from(n) / rest),
    };
    if x > 0.0 { 1.0 - tail } else { tail }
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Router {
    pub fn top_k(k: usize) -> Self {
        let scoring = Scoring::Softmax;
        Self {
            k,
            scoring,
            renormalize: true,
            bias: None,
            groups: None,
            scale: 1.0,
            sparsemixer: None,
        }
    }

    pub fn sparsemixer(jitter: f64) -> Self {
        Self { renormalize: false, sparsemixer: Some(jitter), ..Self::top_k(2) }
    }

    /// Routes one token. Scores are kept as logarithms, which do not underflow.
    pub fn route(&self, logits: &[f64]) -> Picks {
        let not_nan = |x: f64| if x.is_nan() { -INF } else { x };
        let logits: Vec<_> = logits.iter().map(|&x| not_nan(f64::from(x as f32))).collect();
        if logits.iter().all(|&x| x == -INF) {
            let (ids, weights) = ((0..self.k).collect(), vec![0.0; self.k]);
            return Picks { ids, weights, too_close: false };
        }
        let log_scores: Vec<_> = match self.scoring {
            Scoring::Softmax => log_shares(&logits, NonFinite::Saturate),
            Scoring::Sigmoid => logits.iter().map(|&x| -softplus(-x)).collect(),
            _ => logits.iter().map(|&x| if x < -40. { x } else { softplus(x).ln() } / 2.).collect(),
        };
        let biased = |expert: usize| {
            let score = log_scores[expert].exp();
            let value = not_nan(score + self.bias.as_ref().map_or(0.0, |bias| bias[expert]));
            Key { value, slack: 2e-5 * score + 2e-7 * value.abs().min(1e38) }
        };
        let key = |expert: usize| match self.bias {
            Some(_) => biased(expert),
            None => Key { value: logits[expert], slack: 0.0 },
        };
        let keys: Vec<_> = (0..logits.len()).map(key).collect();

        let mut too_close = false;
        let mut eligible: Vec<_> = (0..logits.len()).collect();
        if let Some((count, keep, score)) = self.groups {
            let size = logits.len() / count;
            let group_key = |group: &[usize]| {
                let top = ranked(&keys, group.to_vec());
                if score == GroupScore::Max {
                    return keys[top[0]];
                }
                let add =
                    |a: Key, b: Key| Key { value: a.value + b.value, slack: a.slack + b.slack };
                top.into_iter().take(2).map(biased).reduce(add).expect("a group has an expert")
            };
            let group_keys: Vec<_> = eligible.chunks(size).map(group_key).collect();
            let order = ranked(&group_keys, (0..count).collect());
            too_close = may_swap(&group_keys, &order, keep - 1);
            eligible.retain(|expert| order[..keep].contains(&(expert / size)));
        }
        let mut ids = ranked(&keys, eligible);
        too_close |= (0..self.k).any(|place| may_swap(&keys, &ids, place));
        ids.truncate(self.k);

        let mut picked: Vec<_> = ids.iter().map(|&id| log_scores[id]).collect();
        if let Some(jitter) = self.sparsemixer {
            let mut left = logits.clone();
            for (picked, &id) in picked.iter_mut().zip(&ids) {
                let excess = |x: f64| (left[id] - x) / x.abs().max(left[id]) - 2.0 * jitter;
                too_close |= left.iter().any(|&x| x != left[id] && excess(x).abs() < 1e-3);
                let near: Vec<_> =
                    left.iter().map(|&x| if excess(x) > 0.0 { -INF } else { x }).collect();
                *picked = if left[id] == -INF {
                    -INF
                } else {
                    log_shares(&near, NonFinite::Saturate)[id]
                };
                left[id] = -INF;
            }
        }
        if self.renormalize {
            picked = log_shares(&picked, NonFinite::Saturate);
        }
        let weights = picked.into_iter().map(|log| exp(log) * self.scale).collect();
        Picks { ids, weights, too_close }
    }
}

/// E matrices of N rows by K columns.
#[derive(Clone)]
pub struct Matrices {
    pub dims: (usize, usize, usize),
    pub values: Vec<f64>,
    pub scale: Vec<f64>,
    pub bias: Vec<f64>,
}

impl Matrices {
    pub fn new(dims: (usize, usize, usize), values: Vec<f64>) -> Self {
        Self { dims, values, scale: vec![1.0; dims.0], bias: vec![0.0; dims.0 * dims.1] }
    }

    fn expert(&self, id: f64) -> Option<usize> {
        (0.0..self.dims.0 as f64).contains(&id).then_some(id as usize)
    }

    pub fn apply(&self, expert: usize, x: &[f64]) -> Vec<f64> {
        let (_, n, k) = self.dims;
        let output = |row: usize| {
            let dot: f64 = self.values[row * k..][..k].iter().zip(x).map(|(w, x)| w * x).sum();
            self.scale[expert] * dot + self.bias[row]
        };
        (expert * n..(expert + 1) * n).map(output).collect()
    }

    /// `xs` is `[T, inputs, K]` and `ids` is `[T, slots]`.
    pub fn mul_mat_id(&self, xs: &[f64], inputs: usize, ids: &[f64], slots: usize) -> Vec<f64> {
        let (_, n, k) = self.dims;
        let row = |(at, &id): (usize, &f64)| {
            let x = &xs[(at / slots * inputs + at % slots % inputs) * k..][..k];
            self.expert(id).map_or(vec![0.0; n], |expert| self.apply(expert, x))
        };
        ids.iter().enumerate().flat_map(row).collect()
    }
}

#[derive(Clone)]
pub struct Experts {
    /// `[E, F, H]`, or if fused `[E, 2F, H]` with the gate's rows first.
    pub up: Matrices,
    pub gate: Option<Matrices>,
    pub down: Matrices,
    pub activation: Activation,
}

fn activate(activation: Activation, g: f64, up: Option<f64>) -> f64 {
    let times = |of_up: &dyn Fn(f64) -> f64| up.map_or(1.0, of_up);
    match activation {
        Activation::Silu => g * sigmoid(g) * times(&|u| u),
        Activation::GeluTanh => {
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (g + 0.044715 * g.powi(3));
            0.5 * g * (1.0 + inner.tanh()) * times(&|u| u)
        }
        Activation::Relu2 => g.max(0.0).powi(2) * times(&|u| u),
        Activation::ClampedSilu { limit } => {
            g.min(limit) * sigmoid(g.min(limit)) * times(&|u| u.clamp(-limit, limit))
        }
        Activation::SwigluOai { alpha, limit } => {
            g.min(limit) * sigmoid(alpha * g.min(limit)) * times(&|u| u.clamp(-limit, limit) + 1.0)
        }
        Activation::Gelu => g * normal_share(g) * times(&|u| u),
        Activation::SiluThenClamp { limit } => {
            (g * sigmoid(g)).clamp(-INF, limit) * times(&|u| u.clamp(-limit, limit))
        }
        Activation::Situ { gate_cap, up_cap } => {
            let capped = |x: f64, cap: f64| if cap == INF { x } else { cap * (x / cap).tanh() };
            capped(g, gate_cap) * sigmoid(g) * times(&|u| capped(u, up_cap))
        }
        _ => panic!("{activation:?} is missing from the reference"),
    }
}

impl Experts {
    pub fn apply(&self, expert: usize, x: &[f64]) -> Vec<f64> {
        let width = self.down.dims.2;
        let projections = self.gate.iter().chain([&self.up]);
        let both: Vec<_> = projections.flat_map(|matrices| matrices.apply(expert, x)).collect();
        let hidden = |i: usize| activate(self.activation, both[i], both.get(width + i).copied());
        self.down.apply(expert, &(0..width).map(hidden).collect::<Vec<_>>())
    }

    /// `xs` is `[T, H]`; `weights` and `ids` are `[T, slots]`.
    pub fn forward(&self, xs: &[f64], weights: &[f64], ids: &[f64], slots: usize) -> Vec<f64> {
        let hidden = self.down.dims.1;
        let mut out = vec![0.0; xs.len()];
        for (at, (&id, weight)) in ids.iter().zip(weights).enumerate() {
            let (Some(expert), start) = (self.up.expert(id), at / slots * hidden) else { continue };
            for (out, y) in out[start..].iter_mut().zip(self.apply(expert, &xs[start..][..hidden]))
            {
                *out += weight * y;
            }
        }
        out
    }
}
