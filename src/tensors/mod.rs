//! What candle's tensors lack.

pub(crate) mod copy;
pub(crate) mod view;
