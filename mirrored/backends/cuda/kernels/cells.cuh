// One unit of each recurrent cell, as graph/cells.py defines them. A cell is made from its sums and from its `memory`,
// the last of its states before the step. `pull_back` turns the gradients of its new states into those of the old
// ones, but for what comes through the recurrent product.

// Good to about 1e-6, and several times quicker than the exact function, for which every step would wait.
struct Tanh {
  static INLINE float of(float x) {
    const float square = x * x, near_zero = fmaf(x * square, fmaf(square, 2.f / 15, -1.f / 3), x);
    return square < 0.02f ? near_zero : fmaf(sigmoid(2 * x), 2, -1);
  }
  static INLINE float pull_back(float g, float y) { return g * fmaf(-y, y, 1); }
};

struct Relu {
  static INLINE float of(float x) { return x < 0 ? 0 : x; }
  static INLINE float pull_back(float g, float y) { return y > 0 ? g : 0; }
};

template <class Activation> struct Simple {
  static constexpr int GATES = 1, SUMS = 1, STATES = 1;
  float states[1];

  INLINE Simple(const float (&sums)[1], float) : states{Activation::of(sums[0])} {}

  INLINE void pull_back(float (&d_states)[1], float (&d_sums)[1]) const {
    d_sums[0] = Activation::pull_back(d_states[0], states[0]);
    d_states[0] = 0;
  }
};

template <class Activation> struct Lstm {
  static constexpr int GATES = 4, SUMS = 4, STATES = 2;
  float c, i, f, g, o, activated, states[2];

  INLINE Lstm(const float (&sums)[4], float memory) : c(memory) {
    i = sigmoid(sums[0]), f = sigmoid(sums[1]), g = Activation::of(sums[2]), o = sigmoid(sums[3]);
    states[1] = fmaf(f, c, i * g);
    activated = Activation::of(states[1]);
    states[0] = o * activated;
  }

  INLINE void pull_back(float (&d_states)[2], float (&d_sums)[4]) const {
    const float dh = d_states[0], dc = d_states[1] + Activation::pull_back(dh * o, activated);
    d_sums[0] = dc * (g * i * (1 - i));
    d_sums[1] = dc * (c * f * (1 - f));
    d_sums[2] = Activation::pull_back(dc * i, g);
    d_sums[3] = dh * (activated * o * (1 - o));
    d_states[0] = 0, d_states[1] = dc * f;
  }
};

// The candidate's two terms stay apart: sum 2 is the input's, and sum 3 the state's.
template <class Activation> struct Gru {
  static constexpr int GATES = 3, SUMS = 4, STATES = 1;
  float h, past, z, reset, candidate, states[1];

  INLINE Gru(const float (&sums)[4], float memory) : h(memory), past(sums[3]) {
    z = sigmoid(sums[0]), reset = sigmoid(sums[1]);
    candidate = Activation::of(fmaf(reset, past, sums[2]));
    states[0] = fmaf(z, h, (1 - z) * candidate);
  }

  INLINE void pull_back(float (&d_states)[1], float (&d_sums)[4]) const {
    const float dh = d_states[0];
    d_sums[0] = dh * ((h - candidate) * z * (1 - z));
    d_sums[2] = Activation::pull_back(dh * (1 - z), candidate);
    d_sums[1] = d_sums[2] * (past * reset * (1 - reset));
    d_sums[3] = d_sums[2] * reset;
    d_states[0] = dh * z;
  }
};
