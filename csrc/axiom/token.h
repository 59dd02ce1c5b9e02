// The part of Axiom's rule that works on one token's vectors, with its gradients.
#pragma once

#include <cmath>

#include "axiom/matrix.h"

namespace fastweight::axiom {

constexpr float kKeyEps = 1e-6f;
constexpr float kErrorEps = 1e-5f;

// What the forward pass keeps of each token: κ, Wκ, the write u, and Wᵀq.
enum SavedRow { kKey, kRecall, kWrite, kRead, kSavedRows };

// `each(j)` gives the lanes that start at j.
template <class Each>
INLINE float total(Index width, const Each& each) {
  Vec sums = {};
  for (Index j = 0; j < width; j += kLanes) sums += each(j);
  return sum(sums);
}

INLINE float dot(const float* a, const float* b, Index width) {
  return total(width, [&](Index j) { return load(a + j) * load(b + j); });
}

// Pointers to rows of the caller's tensors hold d floats. All others are padded.
class Token {
 public:
  // `params` is γ [d], b [d], α and β.
  Token(Index d, float eps, bool stabilize, bool gated, const float* params)
      : d_(d), width_(padded(d)), eps_(eps), stabilize_(stabilize), gated_(gated),
        sharpness_(params[2 * d]), threshold_(params[2 * d + 1]), rows_(kRows, width_) {
    std::copy_n(params, d, rows_[kGain]);
    std::copy_n(params + d, d, rows_[kBias]);
    std::fill_n(rows_[kReal], d, 1.0f);
  }

  void pad(const float* from, float* to) const {
    fill(to, [&](Index j) { return j < d_ ? load_some(from + j, d_ - j) : Vec{}; });
  }

  void key(const float* k, float* into) const {
    pad(k, into);
    if (!stabilize_) return;
    const float scale = 1 / (std::sqrt(dot(into, into, width_)) + kKeyEps);
    fill(into, [&](Index j) { return load(into + j) * scale; });
  }

  // Adds to d_k.
  void key_backward(const float* k, const float* d_key, float* d_k) {
    pad(k, rows_[kWork]);
    float scale = 1, along = 0;
    if (stabilize_) {
      const float length = std::sqrt(dot(rows_[kWork], rows_[kWork], width_));
      scale = 1 / (length + kKeyEps);
      if (length > 0) along = dot(d_key, rows_[kWork], width_) * scale / length;
    }
    emit(d_k, [&](Index j) {
      return load_some(d_k + j, d_ - j) + scale * (load(d_key + j) - along * row(kWork, j));
    });
  }

  // The u of the update W ← keep·W + uκᵀ, given `recall` = Wκ.
  void write(const float* qkv, const float* recall, float rate, float keep, float* into) {
    const Error error = measure(qkv, recall);
    const float eta = rate * error.surprise;
    const float of_target = gated_ ? eta : 0, of_error = eta * keep * error.scale;
    fill(into, [&](Index j) { return of_target * row(kTarget, j) - of_error * row(kError, j); });
  }

  struct RateGradients {
    float rate, keep;
  };

  // Fills d_recall, and the k and v parts of d_qkv.
  RateGradients write_backward(const float* qkv, const float* recall, float rate, float keep,
                               const float* d_write, float* d_recall, float* d_qkv) {
    const Error error = measure(qkv, recall);
    const float eta = rate * error.surprise;
    const float along_error = error.scale * dot(d_write, rows_[kError], width_);
    const float d_eta = (gated_ ? dot(d_write, rows_[kTarget], width_) : 0) - keep * along_error;
    const float d_logit = d_eta * eta * (1 - error.surprise);
    d_sharpness_ += d_logit * (error.size - threshold_);
    d_threshold_ -= d_logit * sharpness_;

    const float of_size = error.size > 0 ? d_logit * sharpness_ / error.size : 0;
    const float of_target = gated_ ? eta : 0, of_error = eta * keep * error.scale;
    fill(rows_[kWork],
         [&](Index j) { return of_size * row(kError, j) - of_error * load(d_write + j); });
    const auto d_target = [&](Index j) { return of_target * load(d_write + j) - row(kWork, j); };
    emit(d_qkv + d_, [&](Index j) { return -d_target(j); });
    emit(d_qkv + 2 * d_, d_target);

    norm_backward(error.variance, d_recall);
    // The error was also divided by the prediction's spread.
    const float d_variance = 0.5f * eta * keep * along_error * error.scale * error.scale;
    const float of_normed = 2 * d_variance * std::sqrt(error.variance + eps_) / d_;
    fill(d_recall, [&](Index j) { return load(d_recall + j) + of_normed * row(kNormed, j); });
    fill(rows_[kBiasGradient], [&](Index j) { return row(kBiasGradient, j) + load(d_recall + j); });
    return {d_eta * error.surprise, -eta * along_error};
  }

  void output(const float* q, const float* read, float* into) {
    normalize(q, read);
    emit(into, [&](Index j) { return row(kGain, j) * row(kNormed, j); });
  }

  // The gradient for the sum q + read.
  void output_backward(const float* q, const float* read, const float* d_output, float* d_sum) {
    pad(d_output, rows_[kWork]);
    norm_backward(normalize(q, read), d_sum);
  }

  void parameter_gradients(float* into) {
    std::copy_n(rows_[kGainGradient], d_, into);
    std::copy_n(rows_[kBiasGradient], d_, into + d_);
    into[2 * d_] = d_sharpness_;
    into[2 * d_ + 1] = d_threshold_;
  }

  template <class Each>
  INLINE void fill(float* to, const Each& each) const {
    for (Index j = 0; j < width_; j += kLanes) store(to + j, each(j));
  }

  template <class Each>
  INLINE void emit(float* to, const Each& each) const {
    for (Index j = 0; j < d_; j += kLanes) store_some(to + j, each(j), d_ - j);
  }

 private:
  // kReal is 1, and 0 in the padding.
  enum Row {
    kGain, kBias, kReal, kNormed, kTarget, kError, kWork, kGainGradient, kBiasGradient, kRows
  };

  struct Error {
    float variance, scale, size, surprise;
  };

  INLINE Vec row(Row name, Index j) { return load(rows_[name] + j); }

  // Leaves a + b in kNormed with mean 0 and variance 1, and returns the variance that it had.
  float normalize(const float* a, const float* b) {
    const float mean = total(width_, [&](Index j) { return load(a + j) + load(b + j); }) / d_;
    fill(rows_[kNormed], [&](Index j) { return load(a + j) + load(b + j) - mean * row(kReal, j); });
    const float variance = dot(rows_[kNormed], rows_[kNormed], width_) / d_;
    const float scale = 1 / std::sqrt(variance + eps_);
    fill(rows_[kNormed], [&](Index j) { return row(kNormed, j) * scale; });
    return variance;
  }

  // Takes the gradient in kWork back through γ and the latest `normalize`.
  void norm_backward(float variance, float* into) {
    fill(rows_[kGainGradient],
         [&](Index j) { return row(kGainGradient, j) + row(kWork, j) * row(kNormed, j); });
    const auto d_normed = [&](Index j) { return row(kWork, j) * row(kGain, j); };
    const float mean = total(width_, d_normed) / d_;
    const float along = total(width_, [&](Index j) { return d_normed(j) * row(kNormed, j); }) / d_;
    const float scale = 1 / std::sqrt(variance + eps_);
    fill(into, [&](Index j) {
      return scale * (d_normed(j) - mean * row(kReal, j) - along * row(kNormed, j));
    });
  }

  // Fills kTarget and kError.
  Error measure(const float* qkv, const float* recall) {
    const float variance = normalize(recall, rows_[kBias]);
    emit(rows_[kTarget], [&](Index j) {
      return load_some(qkv + 2 * d_ + j, d_ - j) - load_some(qkv + d_ + j, d_ - j);
    });
    fill(rows_[kError], [&](Index j) { return row(kGain, j) * row(kNormed, j) - row(kTarget, j); });
    const float size = std::sqrt(dot(rows_[kError], rows_[kError], width_));
    const float surprise = sigmoid(splat(sharpness_ * (size - threshold_)))[0];
    return {variance, 1 / std::sqrt(variance + kErrorEps), size, surprise};
  }

  const Index d_, width_;
  const float eps_;
  const bool stabilize_, gated_;
  const float sharpness_, threshold_;
  double d_sharpness_ = 0, d_threshold_ = 0;
  Rows rows_;
};

}  // namespace fastweight::axiom
