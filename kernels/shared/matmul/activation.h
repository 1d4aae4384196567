// The activations. With `g` and `u` the limited projections, each is
// `g * sigmoid(g * (linear + cubic * g^2)) * (u + shift)`, or starts with `max(g, 0)^2`.
// Limits are comparisons, which keep a NaN.

enum : u32 { NO_ACTIVATION, SIGMOID_GATE, RELU2 };

struct DeviceActivation {
    u32 shape;
    float linear, cubic, limit, shift;
};

FN float limit_up(CONSTANT DeviceActivation& params, float up) {
    return up > params.limit ? params.limit : up < -params.limit ? -params.limit : up;
}

// Any activation, without a branch. `up` counts only if `gated`.
FN float activation_value(CONSTANT DeviceActivation& params, float gate, float up, bool gated) {
    const float least = params.shape == RELU2 ? 0.0f : -infinity();
    const float g = gate > params.limit ? params.limit : gate < least ? least : gate;
    const float sigmoid =
        quick_inverse(1.0f + quick_exp(-g * fma32(params.cubic * g, g, params.linear)));
    return g * (params.shape == RELU2 ? g : sigmoid) *
           (gated ? limit_up(params, up) + params.shift : 1.0f);
}

struct Derivatives {
    float value, by_gate, by_up;
};

// A value on its limit counts as within.
FN Derivatives derivatives(CONSTANT DeviceActivation& params, float gate, float up, bool gated) {
    const bool is_relu2 = params.shape == RELU2;
    const float g = gate > params.limit ? params.limit : gate, bend = params.cubic * g * g;
    const float share =
        is_relu2 ? (g < 0.0f ? 0.0f : g) : 1.0f / (1.0f + exp32(-g * (params.linear + bend)));
    const float value = g * share;
    const float slope =
        is_relu2 ? 2.0f * share : share + value * (1.0f - share) * (params.linear + 3.0f * bend);
    const float factor = gated ? limit_up(params, up) + params.shift : 1.0f;
    return Derivatives{value * factor, gate > params.limit ? 0.0f : slope * factor,
                       abs32(up) > params.limit ? 0.0f : value};
}
