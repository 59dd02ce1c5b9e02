// The GELU and the layer norm of the inner model, with the derivatives that its training needs.
//
// A matrix has a row for each feature and a lane for each token, so a mean over the features is a
// plain sum of vectors. `t` is the first of the kLanes tokens at hand.
#pragma once

#include <cmath>

#include "ttt_rule/products.h"

namespace fastweight::ttt {

constexpr float kNormEpsilon = 1e-6f;

// The tanh approximation, written as x · sigmoid(a(x)).
struct Gelu {
  static constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
  Vec x, gate;

  INLINE explicit Gelu(Vec input) : x(input), gate(sigmoid(x * (kLinear + kCubic * x * x))) {}

  INLINE Vec value() const { return x * gate; }
  INLINE Vec slope() const { return gate + x * gate * (1.0f - gate) * inner_slope(); }
  INLINE Vec curvature() const {
    const Vec bend = inner_slope() * inner_slope() * (1.0f - 2.0f * gate) + 6 * kCubic * x;
    return gate * (1.0f - gate) * (2.0f * inner_slope() + x * bend);
  }

 private:
  INLINE Vec inner_slope() const { return kLinear + 3 * kCubic * x * x; }
};

// `count` is even.
template <class Term>
INLINE Vec mean(Index count, const Term& term) {
  Vec even = {}, odd = {};
  for (Index i = 0; i < count; i += 2) even += term(i), odd += term(i + 1);
  return (even + odd) * (1.0f / count);
}

// Centres and scales `z` in place, and returns the inverse of its standard deviation.
inline Vec normalise(Matrix& z, Index t) {
  const Vec centre = mean(z.rows, [&](Index i) { return z(i, t); });
  Vec inverse_std = kNormEpsilon + mean(z.rows, [&](Index i) {
    const Vec centred = z(i, t) -= centre;
    return centred * centred;
  });
  for (int lane = 0; lane < kLanes; ++lane) inverse_std[lane] = 1 / std::sqrt(inverse_std[lane]);
  for (Index i = 0; i < z.rows; ++i) z(i, t) *= inverse_std;
  return inverse_std;
}

// From the gradient of `normed` to that of the values it was made of, in place.
inline void normalise_backward(const Matrix& normed, Vec inverse_std, Matrix& grad, Index t) {
  const Vec centre = mean(normed.rows, [&](Index i) { return grad(i, t); });
  const Vec along = mean(normed.rows, [&](Index i) { return grad(i, t) * normed(i, t); });
  for (Index i = 0; i < normed.rows; ++i)
    grad(i, t) = inverse_std * (grad(i, t) - centre - along * normed(i, t));
}

struct Norm {
  const float *weight, *bias;
};

// Each lane is summed apart, until the end of a sequence.
struct NormGradient {
  Matrix weight, bias;
};

// The inner loss ½‖weight · normalise(z) + bias − target‖², and its gradient by z.
struct InnerLoss {
  // `normed` comes in as z, and `residual` as the target.
  Matrix normed, residual, gradient, inverse_stds;

  InnerLoss(Index size, Index tokens)
      : normed(size, tokens),
        residual(size, tokens),
        gradient(size, tokens),
        inverse_stds(1, tokens) {}

  void differentiate(const Norm& norm, Index t) {
    const Vec inverse_std = inverse_stds(0, t) = normalise(normed, t);
    for (Index i = 0; i < normed.rows; ++i) {
      residual(i, t) = norm.weight[i] * normed(i, t) + norm.bias[i] - residual(i, t);
      gradient(i, t) = norm.weight[i] * residual(i, t);
    }
    normalise_backward(normed, inverse_std, gradient, t);
  }

  // The backward pass of `differentiate`. It uses up `upstream`, which belongs to `gradient`, and
  // leaves there the gradient of the target.
  void backward(const Norm& norm, Matrix& upstream, Matrix& grad_z, NormGradient& grad_norm,
                Index t) const {
    const Index size = normed.rows;
    const Vec inverse_std = inverse_stds(0, t);
    const auto grad_normed = [&](Index i) { return norm.weight[i] * residual(i, t); };
    const Vec own_along = mean(size, [&](Index i) { return grad_normed(i) * normed(i, t); });
    const Vec along = mean(size, [&](Index i) { return upstream(i, t) * normed(i, t); });
    const Vec through_std = mean(size, [&](Index i) { return upstream(i, t) * gradient(i, t); });
    for (Index i = 0; i < size; ++i)
      grad_z(i, t) = -inverse_std * (own_along * upstream(i, t) + along * grad_normed(i));

    normalise_backward(normed, inverse_std, upstream, t);
    for (Index i = 0; i < size; ++i) {
      const Vec grad_residual = norm.weight[i] * upstream(i, t);
      grad_norm.weight(i, 0) += upstream(i, t) * residual(i, t) + grad_residual * normed(i, t);
      grad_norm.bias(i, 0) += grad_residual;
      grad_z(i, t) += norm.weight[i] * grad_residual;
      upstream(i, t) = -grad_residual;
    }
    normalise_backward(normed, inverse_std, grad_z, t);
    for (Index i = 0; i < size; ++i) grad_z(i, t) -= inverse_std * through_std * normed(i, t);
  }
};

}  // namespace fastweight::ttt
