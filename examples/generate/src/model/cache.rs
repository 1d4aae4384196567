//! The KV cache, laid out so that each head's keys and values are a matrix for `mul_mat_id`.

use candle_core::{DType, Result, Tensor};

/// One sequence's keys and values.
pub struct Cache {
    position: usize,
    layers: Vec<Option<KeysValues>>,
}

impl Cache {
    pub(super) fn new(layers: usize) -> Self {
        Self { position: 0, layers: (0..layers).map(|_| None).collect() }
    }

    /// Tokens in the sequence so far.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Counts `tokens` more, and returns the first one's position.
    pub(super) fn advance(&mut self, tokens: usize) -> usize {
        self.position += tokens;
        self.position - tokens
    }

    pub(super) fn layers(&mut self) -> &mut [Option<KeysValues>] {
        &mut self.layers
    }
}

/// Keys `[heads, tokens, head_dim]` and values `[heads, head_dim, tokens]`.
pub(super) struct KeysValues {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KeysValues {
    pub fn tokens(&self) -> usize {
        self.keys.dims()[1]
    }

    /// A view of the first `tokens`.
    pub fn prefix(&self, tokens: usize) -> Result<Self> {
        Ok(Self {
            keys: self.keys.narrow(1, 0, tokens)?,
            values: self.values.narrow(2, 0, tokens)?,
        })
    }

    /// Writes these tokens into `buffer` from `position` on, and returns a view of it up to their
    /// end. Earlier tokens move only when the buffer is full and doubles.
    pub fn append_to(&self, buffer: &mut Option<Self>, position: usize) -> Result<Self> {
        let end = position + self.tokens();
        let roomy = match buffer.take() {
            Some(buffer) if end <= buffer.tokens() => buffer,
            full => {
                let larger = self.zeros(end)?;
                full.map_or(Ok(()), |full| larger.write(&full, 0))?;
                larger
            }
        };
        roomy.write(self, position)?;
        buffer.insert(roomy).prefix(end)
    }

    fn zeros(&self, at_least: usize) -> Result<Self> {
        // Rows of values that lay a power of two apart would share one set of the CPU's cache.
        let tokens = at_least.next_power_of_two().max(256) + 16;
        let (heads, _, head_dim) = self.keys.dims3()?;
        let zeros = |dims| Tensor::zeros(dims, DType::F32, self.keys.device());
        Ok(Self {
            keys: zeros((heads, tokens, head_dim))?,
            values: zeros((heads, head_dim, tokens))?,
        })
    }

    fn write(&self, new: &Self, position: usize) -> Result<()> {
        self.keys.slice_set(&new.keys.contiguous()?, 1, position)?;
        self.values.slice_set(&new.values.contiguous()?, 2, position)
    }
}
