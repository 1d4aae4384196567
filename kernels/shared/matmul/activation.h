// The activations. With `g` and `u` the limited projections, each is
// `g * sigmoid(g * (linear + cubic * g^2)) * (u + shift)`, or starts with `max(g, 0)^2`.
// Limits are comparisons, which keep a NaN.

enum : u32 { NO_ACTIVATION, SIGMOID_CURVE, RELU2 };

struct DeviceCurve {
    u32 shape;
    float linear, cubic, limit, shift;
};

FN float limit_up(CONSTANT DeviceCurve& curve, float up) {
    return up > curve.limit ? curve.limit : up < -curve.limit ? -curve.limit : up;
}

// Any activation, without a branch. `up` counts only if `gated`.
FN float on_curve(CONSTANT DeviceCurve& curve, float gate, float up, bool gated) {
    const float least = curve.shape == RELU2 ? 0.0f : -infinity();
    const float g = gate > curve.limit ? curve.limit : gate < least ? least : gate;
    const float sigmoid = quick_inverse(1.0f + quick_exp(-g * fma32(curve.cubic * g, g, curve.linear)));
    return g * (curve.shape == RELU2 ? g : sigmoid) * (gated ? limit_up(curve, up) + curve.shift : 1.0f);
}

struct Derivatives { float value, by_gate, by_up; };

// A value on its limit counts as within.
FN Derivatives derivatives(CONSTANT DeviceCurve& curve, float gate, float up, bool gated) {
    const bool is_relu2 = curve.shape == RELU2;
    const float g = gate > curve.limit ? curve.limit : gate, bend = curve.cubic * g * g;
    const float share = is_relu2 ? (g < 0.0f ? 0.0f : g) : 1.0f / (1.0f + exp32(-g * (curve.linear + bend)));
    const float value = g * share;
    const float slope = is_relu2 ? 2.0f * share : share + value * (1.0f - share) * (curve.linear + 3.0f * bend);
    const float factor = gated ? limit_up(curve, up) + curve.shift : 1.0f;
    return Derivatives{value * factor, gate > curve.limit ? 0.0f : slope * factor, abs32(up) > curve.limit ? 0.0f : value};
}
