// One head's mini-batch in the dual form. For each layer of the inner model, with weights W:
//
//   X   its inputs for the keys, with a row of ones for the bias
//   E   the inner loss's gradient by its outputs, times each token's rate
//   G   the gradient sum of the tokens that an earlier call read, if there were any
//
//   a query x gives  W'x - τ (G'x + E causal(X'x)),  and the next W is  W - τ_last (G + X E')
//
// Activations have a row for each feature and a lane for each token. Spare lanes have a zero rate.
#pragma once

#include "common/rows.h"
#include "ttt_rule/activations.h"

namespace fastweight::ttt {

struct Shape {
  Index size, hidden, tokens;  // `hidden` is 0 for TTT-Linear.

  int depth() const { return hidden ? 2 : 1; }
  Index inputs(int layer) const { return layer ? hidden : size; }
  Index outputs(int layer) const { return layer + 1 < depth() ? hidden : size; }
  Index count_weights() const {
    return hidden ? (2 * size + 1) * hidden + size : (size + 1) * size;
  }
};

// A matrix for each layer of the inner model.
struct Layers : std::vector<Matrix> {
  // Plain loops, since GCC 12 miscompiles a shared constructor that takes a lambda.
  static Layers weights(const Shape& shape) {
    Layers layers;
    for (int l = 0; l < shape.depth(); ++l)
      layers.emplace_back(shape.inputs(l) + 1, shape.outputs(l));
    return layers;
  }

  static Layers outputs(const Shape& shape) {
    Layers layers;
    for (int l = 0; l < shape.depth(); ++l) layers.emplace_back(shape.outputs(l), shape.tokens);
    return layers;
  }

  static Layers inputs(const Shape& shape) {
    Layers layers;
    for (int l = 0; l < shape.depth(); ++l) {
      Matrix& x = layers.emplace_back(shape.inputs(l) + 1, shape.tokens);
      std::fill_n(x[x.rows - 1], x.stride, 1.0f);
    }
    return layers;
  }

  void read(const float* from) {
    for (Matrix& layer : *this) layer.read(from), from += layer.rows * layer.columns;
  }

  void write(float* to) const {
    for (const Matrix& layer : *this) layer.write(to), to += layer.rows * layer.columns;
  }

  void add_to(float* to) const {
    for (const Matrix& layer : *this) layer.add_to(to), to += layer.rows * layer.columns;
  }

  void zero() {
    for (Matrix& layer : *this) layer.clear();
  }
};

// Keeps the scores [key, query] whose key is not later than their query.
inline void mask_future(Matrix& scores, Index count) {
  for_features(count, count, [&](Index key, Index t) {
    const Bits queries = lane_numbers() + std::uint32_t(t);
    scores(key, t) = queries >= std::uint32_t(key) ? scores(key, t) : Vec{};
  });
}

// The inner model's own forward and backward pass, on the keys.
struct Keys {
  Shape shape;
  Index count = 0;
  Layers weights, inputs, errors;
  InnerLoss loss;
  // `bend` is the derivative of the hidden layer's error by its pre-activation.
  Matrix rates, slope, bend;

  explicit Keys(const Shape& s)
      : shape(s),
        weights(Layers::weights(s)),
        inputs(Layers::inputs(s)),
        errors(Layers::outputs(s)),
        loss(s.size, s.tokens),
        rates(1, s.tokens),
        slope(s.hidden, s.tokens),
        bend(s.hidden, s.tokens) {}

  // Takes `weights`, `rates`, the keys in inputs[0] and the targets in loss.residual.
  template <bool ForBackward>
  void find_errors(const Norm& norm) {
    const Index size = shape.size, hidden = shape.hidden;
    if (hidden) {
      multiply(slope, nullptr, Transposed{weights[0]}, inputs[0], {hidden, size + 1, count});
      for_features(hidden, count, [&](Index i, Index t) {
        const Gelu gelu(slope(i, t));
        inputs[1](i, t) = gelu.value();
        slope(i, t) = gelu.slope();
        if (ForBackward) bend(i, t) = gelu.curvature();
      });
    }
    multiply(loss.normed, nullptr, Transposed{weights.back()}, inputs.back(),
             {size, inputs.back().rows, count});
    for (Index t = 0; t < count; t += kLanes) loss.differentiate(norm, t);
    for_features(size, count, [&](Index i, Index t) {
      errors.back()(i, t) = rates(0, t) * loss.gradient(i, t);
    });
    if (hidden) {
      multiply(errors[0], nullptr, weights[1], errors[1], {hidden, size, count});
      for_features(hidden, count, [&](Index i, Index t) {
        if (ForBackward) bend(i, t) *= errors[0](i, t);
        errors[0](i, t) *= slope(i, t);
      });
    }
  }

  // out = base + scale · X E'. `flipped` is room for a transpose.
  void add_gradients(Layers& out, const Layers* base, float scale, Matrix& flipped) const {
    for (int l = 0; l < shape.depth(); ++l)
      multiply(out[l], base ? &(*base)[l] : nullptr, inputs[l],
               flipped.transpose_of(errors[l], errors[l].rows, count),
               {inputs[l].rows, count, errors[l].rows}, scale);
  }

  // The weights after a whole mini-batch. `next` may be its own.
  void step(Layers& next, const Layers* sums, float last_scale, Matrix& flipped) const {
    add_gradients(next, &weights, -last_scale, flipped);
    for (int l = 0; sums && l < shape.depth(); ++l)
      next[l].each([&](Index i, Index j) {
        next[l](i, j) -= last_scale * (*sums)[l](i, j);
      });
  }
};

// The queries' pass through the weights as they are after each one's token.
struct Queries {
  Layers inputs, changes;
  std::vector<Matrix> scores;
  Matrix slope, normed, inverse_stds;

  explicit Queries(const Shape& s)
      : inputs(Layers::inputs(s)),
        changes(Layers::outputs(s)),
        scores(s.depth(), Matrix(s.tokens, s.tokens)),
        slope(s.hidden, s.tokens),
        normed(s.size, s.tokens),
        inverse_stds(1, s.tokens) {}

  // Takes the queries in inputs[0], and leaves the normalised outputs in `normed`.
  template <bool ForBackward>
  void read(const Keys& keys, const Layers* sums, const float* step_scales) {
    const Index count = keys.count;
    for (int l = 0; l < keys.shape.depth(); ++l) {
      const bool is_hidden = l + 1 < keys.shape.depth();
      Matrix &z = is_hidden ? slope : normed, &change = changes[l];
      const Sizes through_weights{z.rows, inputs[l].rows, count};
      multiply(scores[l], nullptr, Transposed{keys.inputs[l]}, inputs[l],
               {count, inputs[l].rows, count});
      mask_future(scores[l], count);
      multiply(change, nullptr, keys.errors[l], scores[l], {z.rows, count, count});
      if (sums) multiply(change, &change, Transposed{(*sums)[l]}, inputs[l], through_weights);
      multiply(z, nullptr, Transposed{keys.weights[l]}, inputs[l], through_weights);
      for_features(z.rows, count, [&](Index i, Index t) {
        z(i, t) -= load(step_scales + t) * change(i, t);
      });
      if (is_hidden)
        for_features(z.rows, count, [&](Index i, Index t) {
          const Gelu gelu(z(i, t));
          inputs[1](i, t) = gelu.value();
          if (ForBackward) slope(i, t) = gelu.slope();
        });
    }
    for (Index t = 0; t < count; t += kLanes) inverse_stds(0, t) = normalise(normed, t);
  }
};

}  // namespace fastweight::ttt
