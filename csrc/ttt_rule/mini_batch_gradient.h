// The backward pass of mini_batch.h. Each member is the gradient of its namesake there.
#pragma once

#include "ttt_rule/mini_batch.h"

namespace fastweight::ttt {

struct MiniBatchGradient {
  Shape shape;
  Layers weights, sums, key_inputs, query_inputs, errors, outputs;
  NormGradient norm;
  Matrix rates, scores, flipped, flipped_scores;

  explicit MiniBatchGradient(const Shape& s)
      : shape(s),
        weights(Layers::weights(s)),
        sums(Layers::weights(s)),
        key_inputs(Layers::inputs(s)),
        query_inputs(Layers::inputs(s)),
        errors(Layers::outputs(s)),
        outputs(Layers::outputs(s)),
        norm{Matrix(s.size, kLanes), Matrix(s.size, kLanes)},
        rates(1, s.tokens),
        scores(s.tokens, s.tokens),
        flipped(s.tokens, std::max(s.size, s.hidden)),
        flipped_scores(s.tokens, s.tokens) {}

  // The first of the three steps. `total` is the gradient of scale · X E', or null if nothing
  // depends on that. Returns the gradient of `scale`.
  float through_update(const Keys& keys, const Layers* total, float scale) {
    if (!total) {
      errors.zero(), key_inputs.zero();
      return 0;
    }
    Vec grad_scale = {};
    for (int l = 0; l < shape.depth(); ++l) {
      const Index in = shape.inputs(l), out = shape.outputs(l), count = keys.count;
      multiply(errors[l], nullptr, Transposed{(*total)[l]}, keys.inputs[l], {out, in + 1, count});
      for_features(out, count, [&](Index i, Index t) {
        grad_scale += errors[l](i, t) * keys.errors[l](i, t);
        errors[l](i, t) *= scale;
      });
      multiply(key_inputs[l], nullptr, (*total)[l], keys.errors[l], {in, out, count}, scale);
    }
    return sum(grad_scale);
  }

  // Takes outputs.back(), the gradient of `queries.normed`, and gives query_inputs[0].
  void through_queries(const Keys& keys, const Queries& queries, const Layers* given_sums,
                       const float* step_scales, float* grad_scales) {
    const Index count = keys.count;
    for (Index t = 0; t < count; t += kLanes)
      normalise_backward(queries.normed, queries.inverse_stds(0, t), outputs.back(), t);
    for (int l = shape.depth() - 1; l >= 0; --l) {
      const Index in = shape.inputs(l), out = shape.outputs(l);
      Matrix &upstream = outputs[l], &x = query_inputs[l];
      multiply(x, nullptr, keys.weights[l], upstream, {in, out, count});
      add_outer(weights[l], queries.inputs[l], in + 1, upstream, count);

      for (Index t = 0; t < count; t += kLanes) {
        const Vec along =
            mean(out, [&](Index i) { return upstream(i, t) * queries.changes[l](i, t); });
        store(grad_scales + t, load(grad_scales + t) - float(out) * along);
        for (Index i = 0; i < out; ++i) upstream(i, t) *= -load(step_scales + t);
      }
      if (given_sums) {
        multiply(x, &x, (*given_sums)[l], upstream, {in, out, count});
        add_outer(sums[l], queries.inputs[l], in + 1, upstream, count);
      }
      multiply(errors[l], &errors[l], upstream,
               flipped_scores.transpose_of(queries.scores[l], count, count), {out, count, count});
      multiply(scores, nullptr, Transposed{keys.errors[l]}, upstream, {count, out, count});
      mask_future(scores, count);
      multiply(x, &x, keys.inputs[l], scores, {in, count, count});
      multiply(key_inputs[l], &key_inputs[l], queries.inputs[l],
               flipped_scores.transpose_of(scores, count, count), {in, count, count});
      if (l > 0)
        for_features(in, count, [&](Index i, Index t) {
          outputs[0](i, t) = x(i, t) * queries.slope(i, t);
        });
    }
  }

  // Completes key_inputs[0] and `rates`, and leaves the gradient of the targets in errors.back().
  void through_keys(const Keys& keys, const Norm& inner_norm) {
    const Index size = shape.size, hidden = shape.hidden, count = keys.count;
    Matrix& last = errors.back();
    if (hidden) {
      for_features(hidden, count, [&](Index i, Index t) {
        outputs[0](i, t) = errors[0](i, t) * keys.bend(i, t);
        errors[0](i, t) *= keys.slope(i, t);
      });
      multiply(last, &last, Transposed{keys.weights[1]}, errors[0], {size, hidden, count});
      add_outer(weights[1], errors[0], hidden, keys.errors[1], count);
    }
    for (Index t = 0; t < count; t += kLanes) {
      const Vec along = mean(size, [&](Index i) { return last(i, t) * keys.loss.gradient(i, t); });
      rates(0, t) = float(size) * along;
      for (Index i = 0; i < size; ++i) last(i, t) *= keys.rates(0, t);
      keys.loss.backward(inner_norm, last, outputs.back(), norm, t);
    }
    for (int l = shape.depth() - 1; l >= 0; --l) {
      const Index in = shape.inputs(l);
      multiply(key_inputs[l], &key_inputs[l], keys.weights[l], outputs[l],
               {in, shape.outputs(l), count});
      add_outer(weights[l], keys.inputs[l], in + 1, outputs[l], count);
      if (l > 0)
        for_features(in, count, [&](Index i, Index t) {
          outputs[0](i, t) += key_inputs[1](i, t) * keys.slope(i, t);
        });
    }
  }

 private:
  // Adds the sum over the tokens of left · right' to the first `rows` of `total`.
  void add_outer(Matrix& total, const Matrix& left, Index rows, const Matrix& right, Index count) {
    multiply(total, &total, left, flipped.transpose_of(right, right.rows, count),
             {rows, count, right.rows});
  }
};

}  // namespace fastweight::ttt
