// How recall changes the network's prediction. _ops/recall_gate/portable.py defines it.
#include "common/recall.h"
#include "common/rows.h"

namespace fastweight {
namespace {

using Token = std::int32_t;

constexpr int kHidden = 32, kVectors = kHidden / kLanes, kContext = 40;
constexpr float kRecencyScale = 4;

// The start of the gate's vector of weights. Each token's recency gain follows it.
struct Weights {
  float by_feature[kFeatures][kHidden], by_summary[kSummary][kHidden], by_log_prob[kHidden];
  float out[2][kHidden], out_bias[2], recency[kRecent];

  float* gains() { return (float*)(this + 1); }
  const float* gains() const { return (const float*)(this + 1); }
};

struct Units {
  Vec parts[kVectors] = {};

  INLINE void add(float factor, const float* row) {
    for (int i = 0; i < kVectors; ++i) parts[i] += factor * load(row + i * kLanes);
  }
  INLINE void add_to(float factor, float* row) const {
    for (int i = 0; i < kVectors; ++i)
      store(row + i * kLanes, load(row + i * kLanes) + factor * parts[i]);
  }
  INLINE float dot(const float* row) const {
    Vec total = {};
    for (int i = 0; i < kVectors; ++i) total += parts[i] * load(row + i * kLanes);
    return sum(total);
  }
};

struct Evidence {
  const Token (*candidates)[kCandidates];
  const Hit (*hits)[kCandidates][kSlots];
  const float (*summary)[kSummary];
  const Token (*recent)[kRecent];
};

// One row of logits at a time. The methods are called in the order in which they stand.
template <class T>
class Row {
 public:
  Row(Index vocab, const Weights& weights, const Evidence& evidence)
      : vocab_(vocab), w_(weights), evidence_(evidence), z_(vocab + kLanes), p_(vocab + kLanes) {}

  void read(Index row, const T* values) {
    row_ = row;
    for_lanes(vocab_, LANES(j, n) { store(&z_[j], load_some(values + j, n)); });
    const float strength = strength_ = kRecencyScale * (1 + widen(values[vocab_ + kHidden]));
    const Token* const recent = evidence_.recent[row];
    int rank = 0;
    for (; rank < kRecent && exists(recent[rank]); ++rank)
      z_[recent[rank]] += strength * w_.recency[rank] * w_.gains()[recent[rank]];
    recents_ = rank;
    std::fill_n(&z_[vocab_], kLanes, z_[0]);
    for (count_ = 0; count_ < kCandidates && exists(candidate(count_));) ++count_;
    softmax();
    Units context;
    for (int i = 0; i < kVectors; ++i) context.parts[i] = load(values + vocab_ + i * kLanes);
    for (int i = 0; i < kSummary; ++i) context.add(evidence_.summary[row][i], w_.by_summary[i]);
    score_candidates(context);
  }

  void write_log_probs(T* values) const {
    const float shift = log_total_ + log_mass_;
    for_lanes(vocab_, LANES(j, n) { store_some(values + j, load(&z_[j]) - shift, n); });
    for (int k = 0; k < count_; ++k) narrow(values + candidate(k), score(k) - log_mass_);
  }

  float loss(Index target) const {
    const int k = place_of(target);
    return log_mass_ - (k < count_ ? score(k) : z_[target] - log_total_);
  }

  // Replaces the row with the loss's gradient, and adds that of the weights to `grad`.
  void write_gradient(Index target, T* values, Weights& grad) {
    const int chosen = place_of(target);
    float grad_log_probs[kCandidates];
    float through_total = std::exp(log_rest_ - log_mass_) - (chosen == count_);
    Units grad_context;
    for (int k = 0; k < count_; ++k) {
      const float grad_score = (kept_[k] + added_[k]) / mass_ - (k == chosen);
      through_total += grad_log_probs[k] = candidate_backward(k, grad_score, grad_context, grad);
    }
    // From here on `z_` holds the gradient of the logits.
    const float factor = (std::exp(std::min(-log_mass_, 80.0f)) - through_total) / total_;
    for_lanes(vocab_, LANES(j, n) {
      store(&z_[j], load(&p_[j]) * factor);
      store_some(values + j, load(&z_[j]), n);
    });
    if (chosen == count_) narrow(values + target, z_[target] -= 1);
    for (int k = 0; k < count_; ++k) {
      z_[candidate(k)] = grad_log_probs[k] - probabilities_[k] * through_total;
      narrow(values + candidate(k), z_[candidate(k)]);
    }

    float grad_strength = 0;
    const Token* const recent = evidence_.recent[row_];
    const float strength = strength_;
    for (int rank = 0; rank < recents_; ++rank) {
      const float grad_logit = z_[recent[rank]], recency = w_.recency[rank];
      const float by_rank = grad_logit * w_.gains()[recent[rank]];
      grad_strength += by_rank * recency;
      grad.recency[rank] += by_rank * strength;
      grad.gains()[recent[rank]] += grad_logit * recency * strength;
    }
    for (int i = 0; i < kSummary; ++i)
      grad_context.add_to(evidence_.summary[row_][i], grad.by_summary[i]);
    for (int i = 0; i < kVectors; ++i) store(values + vocab_ + i * kLanes, grad_context.parts[i]);
    std::fill_n(values + vocab_ + kHidden, kContext - kHidden, T{});
    narrow(values + vocab_ + kHidden, kRecencyScale * grad_strength);
  }

 private:
  bool exists(Token token) const { return std::uint64_t(token) < std::uint64_t(vocab_); }
  Token candidate(int k) const { return evidence_.candidates[row_][k]; }
  int place_of(Index token) const {
    return std::find(evidence_.candidates[row_], evidence_.candidates[row_] + count_, token) -
           evidence_.candidates[row_];
  }
  float score(int k) const {
    const float high = std::max(log_kept_[k], log_added_[k]);
    return high + std::log1p(std::exp(-std::abs(log_kept_[k] - log_added_[k])));
  }

  // The other tokens' mass is summed by itself, since 1 minus the candidates' would cancel.
  void softmax() {
    Vec highest = splat(z_[0]), rest = {};
    for (Index j = 0; j < vocab_; j += kLanes)
      highest = load(&z_[j]) > highest ? load(&z_[j]) : highest;
    float top = z_[0];
    for (int i = 0; i < kLanes; ++i) top = std::max(top, highest[i]);
    for (Index j = 0; j < vocab_; j += kLanes) store(&p_[j], exp(load(&z_[j]) - top));
    std::fill_n(&p_[vocab_], kLanes, 0.0f);
    total_ = 0;
    for (int k = 0; k < count_; ++k)
      total_ += probabilities_[k] = p_[candidate(k)], p_[candidate(k)] = 0;
    for (Index j = 0; j < vocab_; j += kLanes) rest += load(&p_[j]);
    total_ += sum(rest);
    for (int k = 0; k < count_; ++k) probabilities_[k] /= total_;
    log_total_ = top + std::log(total_);
    log_rest_ = std::log(sum(rest) / total_);
  }

  void score_candidates(const Units& context) {
    float top = log_rest_;
    for (int k = 0; k < count_; ++k) {
      Units units = context;
      log_probs_[k] = z_[candidate(k)] - log_total_;
      units.add(log_probs_[k] / 4 + 1, w_.by_log_prob);
      for_features(evidence_.hits[row_][k],
                   [&](int i, float x) { units.add(x, w_.by_feature[i]); });
      for (Vec& part : units.parts) part = part < 0 ? Vec{} : part;
      units_[k] = units;
      log_kept_[k] = log_probs_[k] + units.dot(w_.out[0]) + w_.out_bias[0];
      log_added_[k] = units.dot(w_.out[1]) + w_.out_bias[1];
      top = std::max({top, log_kept_[k], log_added_[k]});
    }
    for (int k = 0; k < kCandidates; k += kLanes) {
      store(kept_ + k, exp(load(log_kept_ + k) - top));
      store(added_ + k, exp(load(log_added_ + k) - top));
      store(kept_share_ + k, sigmoid(load(log_kept_ + k) - load(log_added_ + k)));
    }
    mass_ = std::exp(log_rest_ - top);
    for (int k = 0; k < count_; ++k) mass_ += kept_[k] + added_[k];
    log_mass_ = top + std::log(mass_);
  }

  // Returns the gradient of the network's own log-probability of the candidate.
  float candidate_backward(int k, float grad_score, Units& grad_context, Weights& grad) const {
    const float grad_out[2] = {grad_score * kept_share_[k], grad_score * (1 - kept_share_[k])};
    Units grad_units;
    for (int i = 0; i < 2; ++i) {
      grad_units.add(grad_out[i], w_.out[i]);
      units_[k].add_to(grad_out[i], grad.out[i]);
      grad.out_bias[i] += grad_out[i];
    }
    for (int i = 0; i < kVectors; ++i) {
      grad_units.parts[i] = units_[k].parts[i] > 0 ? grad_units.parts[i] : Vec{};
      grad_context.parts[i] += grad_units.parts[i];
    }
    grad_units.add_to(log_probs_[k] / 4 + 1, grad.by_log_prob);
    for_features(evidence_.hits[row_][k],
                 [&](int i, float x) { grad_units.add_to(x, grad.by_feature[i]); });
    return grad_out[0] + grad_units.dot(w_.by_log_prob) / 4;
  }

  const Index vocab_;
  const Weights& w_;
  const Evidence evidence_;
  std::vector<float> z_, p_;  // The logits with their recency, and their exponentials.
  Index row_;
  int count_, recents_;
  float strength_, total_, log_total_, log_rest_, mass_, log_mass_;
  Units units_[kCandidates];
  float probabilities_[kCandidates], log_probs_[kCandidates];
  float log_kept_[kCandidates] = {}, log_added_[kCandidates] = {};
  float kept_[kCandidates], added_[kCandidates], kept_share_[kCandidates];
};

}  // namespace

// Each row of `values` has `vocab` logits and then the context. Without `targets`, the logits
// become log-probabilities. With them, `losses` is written as by `cross_entropy`. With
// `grad_weights` too, which has a row for each block of rows, `values` becomes its gradient.
EXPORT void recall_gate(Index threads, Index is_bfloat16, Index rows, Index vocab,
                        const Weights* weights, const Token (*candidates)[kCandidates],
                        const Hit (*hits)[kCandidates][kSlots], const float (*summary)[kSummary],
                        const Token (*recent)[kRecent], const Index* targets, void* all_values,
                        float* losses, float* grad_weights) {
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index block, Index first, Index last) {
      Row<T> gate(vocab, *weights, {candidates, hits, summary, recent});
      for (Index row = first; row < last; ++row) {
        T* const values = (T*)all_values + row * (vocab + kContext);
        if (targets && (targets[row] < 0 || targets[row] >= vocab)) {
          losses[row] = targets[row] < 0 ? 0 : NAN;
          std::fill_n(values, vocab + kContext, zero);
          continue;
        }
        gate.read(row, values);
        if (!targets) {
          gate.write_log_probs(values);
          continue;
        }
        losses[row] = gate.loss(targets[row]);
        if (!grad_weights) continue;
        float* const own = grad_weights + block * (sizeof(Weights) / sizeof(float) + vocab);
        gate.write_gradient(targets[row], values, *(Weights*)own);
      }
    });
  });
}

}  // namespace fastweight
