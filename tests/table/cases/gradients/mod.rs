//! Gradients, against finite differences of the f64 reference and against PyTorch.

pub(super) mod checks;
mod experts;
mod layer;
mod loaded;
mod mul_mat_id;
mod pytorch;
mod router;
mod softmax;
mod stack;

use super::Case;

pub fn cases() -> Vec<Vec<Case>> {
    let areas = [
        softmax::cases,
        router::cases,
        mul_mat_id::cases,
        experts::cases,
        layer::cases,
        loaded::cases,
        pytorch::cases,
    ];
    areas.into_iter().flat_map(|cases| cases()).collect()
}
