//! The KV cache, laid out so that each head's keys and values are a matrix for `mul_mat_id`.

use candle_core::{DType, Result, Tensor};

/// One sequence's keys and values.
pub struct Cache {
    position: usize,
    layers: Vec<Buffer>,
}

impl Cache {
    pub(super) fn new(layers: usize, room: usize) -> Self {
        Self { position: 0, layers: (0..layers).map(|_| Buffer { room, stored: None }).collect() }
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

    pub(super) fn layers(&mut self) -> &mut [Buffer] {
        &mut self.layers
    }
}

/// One layer's share of the cache.
pub(super) struct Buffer {
    /// Tokens to make room for at first.
    room: usize,
    stored: Option<KeysValues>,
}

impl Buffer {
    /// Writes `new` from `position` on, and returns a view up to its end. Earlier tokens move only
    /// when the buffer is full and doubles.
    pub fn append(&mut self, new: &KeysValues, position: usize) -> Result<KeysValues> {
        let end = position + new.tokens();
        let roomy = match self.stored.take() {
            None => new.zeros(end.max(self.room))?,
            Some(stored) if end <= stored.tokens() => stored,
            Some(full) => {
                let larger = new.zeros(end.max(2 * full.tokens()))?;
                larger.write(&full, 0)?;
                larger
            }
        };
        roomy.write(new, position)?;
        self.stored.insert(roomy).prefix(end)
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

    fn zeros(&self, at_least: usize) -> Result<Self> {
        // Rows of values that lay a power of two apart would share one set of the CPU's cache.
        let tokens = at_least.next_multiple_of(32) + 16;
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
