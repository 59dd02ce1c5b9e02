// How recall changes the network's prediction. _recall/gate/portable.py defines it.
#include <memory>
#include <utility>

#include "common/kernels.h"
#include "common/rows.h"

namespace fastweight {
namespace {

constexpr float kRecencyScale = 4;

// A value for each hidden unit.
template <int count>
struct Units {
  static constexpr int kVectors = count / kLanes;
  Vec parts[kVectors] = {};

  INLINE void add(float factor, const Units& other) {
    for (int i = 0; i < kVectors; ++i) parts[i] += factor * other.parts[i];
  }
  // Its lanes sum to the dot product.
  INLINE Vec times(const Units& other) const {
    Vec total = parts[0] * other.parts[0];
    for (int i = 1; i < kVectors; ++i) total += parts[i] * other.parts[i];
    return total;
  }
};

// The start of the gate's vector, as `GateWeights` names it. Each token's recency gain follows.
template <class L>
struct Weights {
  static constexpr Index kSize = (L::kFeatures + L::kSummary + 3) * L::kGateUnits + 2 + L::kRecent;

  Units<L::kGateUnits> by_feature[L::kSlots][kSlotFeatures], by_summary[L::kSummary], by_log_prob,
      out[2];
  float out_bias[2] = {}, recency[L::kRecent] = {};
};

// One row of logits at a time. The methods are called in the order in which they stand.
template <class L, class T>
class Row {
  using Units = fastweight::Units<L::kGateUnits>;
  static constexpr int kHidden = L::kGateUnits, kVectors = Units::kVectors, kContext = L::kGateRows;
  static constexpr int kCandidates = L::kCandidates, kSummary = L::kSummary, kRecent = L::kRecent;

 public:
  Row(Index vocab, float floor, const Weights<L>& weights, const float* gains,
      const Evidence<L>& evidence)
      : vocab_(vocab), vectors_((vocab + kLanes - 1) / kLanes), floor_(floor), w_(weights),
        gains_(gains), evidence_(evidence), storage_(new Vec[2 * vectors_]),
        z_((float*)&storage_[0]), p_((float*)&storage_[vectors_]) {}

  void read(Index row, const T* values) {
    next_ = values + vocab_ + kContext;
    row_ = row, candidates_ = evidence_.candidates[row], recent_ = evidence_.recent[row];
    count_ = listed(candidates_, kCandidates), recents_ = listed(recent_, kRecent);
    used_ = parts_of(count_, kLanes) * kLanes;
    float* const z = z_;
    for_lanes(vocab_, LANES(j, n) { store(z + j, load_some(values + j, n)); });
    std::fill(z + vocab_, z + vectors_ * kLanes, -INFINITY);
    boost_recent(kRecencyScale * (1 + widen(values[vocab_ + kHidden])));
    softmax();
    Units context;
    for (int i = 0; i < kVectors; ++i) context.parts[i] = load(values + vocab_ + i * kLanes);
    for (int i = 0; i < kSummary; ++i) context.add(evidence_.summary[row][i], w_.by_summary[i]);
    run_hidden_layer(context);
    score_candidates();
  }

  void write_log_probs(T* values) const {
    const float shift = log_total_ + log_mass_;
    for_lanes(vocab_, LANES(j, n) { store_some(values + j, load(z_ + j) - shift, n); });
    for (int k = 0; k < count_; ++k) narrow(values + candidates_[k], score(k) - log_mass_);
  }

  float loss(Index target) const {
    const int k = place_of(target);
    return log_mass_ - (k < count_ ? score(k) : z_[target] - log_total_);
  }

  // Replaces the row with the loss's gradient, and adds that of the weights to `grad`.
  void write_gradient(Index target, T* values, Weights<L>& grad, float* grad_gains) {
    const int chosen = place_of(target);
    float grad_log_probs[kCandidates];
    const Units grad_context = gate_backward(chosen, grad_log_probs, grad);
    float through_total = std::exp(log_rest_ - log_mass_) - (chosen == count_);
    for (int k = 0; k < count_; ++k) through_total += grad_log_probs[k];

    // From here on `p_` holds the gradient of the logits.
    const float factor = (std::exp(std::min(-log_mass_, 80.0f)) - through_total) / total_;
    float* const p = p_;
    for_lanes(vocab_, LANES(j, n) {
      const Vec some = load(p + j) * factor;
      store(p + j, some), store_some(values + j, some, n);
    });
    if (chosen == count_) narrow(values + target, p[target] -= 1);
    for (int k = 0; k < count_; ++k) {
      p[candidates_[k]] = grad_log_probs[k] - exps_[k] / total_ * through_total;
      narrow(values + candidates_[k], p[candidates_[k]]);
    }

    const float grad_strength = recency_backward(grad.recency, grad_gains);
    for (int i = 0; i < kSummary; ++i)
      grad.by_summary[i].add(evidence_.summary[row_][i], grad_context);
    for (int i = 0; i < kVectors; ++i) store(values + vocab_ + i * kLanes, grad_context.parts[i]);
    std::fill_n(values + vocab_ + kHidden, kContext - kHidden, T{});
    narrow(values + vocab_ + kHidden, kRecencyScale * grad_strength);
  }

 private:
  // The length of a list of tokens, which ends at the first that does not exist.
  INLINE int listed(const Token* tokens, int most) const {
    for (int i = 0; i < most; i += kLanes) {
      Bits some;
      std::memcpy(&some, tokens + i, sizeof some);
      if (const unsigned ends = lane_bits(some >= std::uint32_t(vocab_)))
        return i + __builtin_ctz(ends);
    }
    return most;
  }
  int place_of(Index token) const {
    return std::find(candidates_, candidates_ + count_, token) - candidates_;
  }
  INLINE float score(int k) const {
    const float high = std::max(log_kept_[k], log_added_[k]);
    return high + std::log1p(std::exp(-std::abs(log_kept_[k] - log_added_[k])));
  }
  float gate_input(int k) const { return log_probs_[k] / 4 + 1; }

  void boost_recent(float strength) {
    strength_ = strength;
    for (int rank = 0; rank < kRecent; ++rank) boosts_[rank] = strength * w_.recency[rank];
#pragma GCC unroll 4
    for (int rank = 0, count = recents_; rank < count; ++rank)
      z_[recent_[rank]] += boosts_[rank] * gains_[recent_[rank]];
  }

  // The other tokens' mass is summed by itself, since 1 minus the candidates' would cancel.
  void softmax() {
    float *const z = z_, *const p = p_;
    const Index size = vectors_ * kLanes;
    Vec rest = {};
    float top = z[0], logits[kCandidates] = {};
    for (int k = 0; k < count_; ++k)
      top = std::max(top, logits[k] = std::exchange(z[candidates_[k]], -INFINITY));
    top = largest(z, size, top);
    for_exponentials(
        size, [&](Index j, Index) { return load(z + j) - top; },
        [&, next = next_](Index j, Index, Vec some) {
          store(p + j, some), rest += some;
          __builtin_prefetch(next + j, 0, 2);  // This loop leaves the memory idle.
        });
    for (int k = 0; k < kCandidates; k += kLanes) store(exps_ + k, exp(load(logits + k) - top));
    total_ = sum(rest);
    for (int k = 0; k < count_; ++k) total_ += exps_[k];
    log_total_ = top + std::log(total_);
    log_rest_ = std::log(sum(rest) / total_);
    for (int k = 0; k < kCandidates; ++k) log_probs_[k] = std::max(logits[k] - log_total_, floor_);
  }

  void run_hidden_layer(const Units& context) {
    for (int k = 0; k < used_; ++k) {
      units_[k] = context;
      units_[k].add(gate_input(k), w_.by_log_prob);
    }
    int count = 0;
    for (int first = 0; first < count_; first += 4)
      for_hits_of_four(evidence_.hits[row_] + first, [&](int k, int slot, Features features) {
        hits_[count++] = {features, first + k, slot};
      });
    hit_count_ = count;
    for (const Occurrence* hit = hits_; hit != hits_ + count; ++hit) {
      Units some;
      for (int i = 0; i < kSlotFeatures; ++i)
        some.add(hit->features[i], w_.by_feature[hit->slot][i]);
      units_[hit->candidate].add(1, some);
    }
    for (int k = 0; k < used_; ++k)
      for (Vec& part : units_[k].parts) part = part < 0 ? Vec{} : part;
  }

  void score_candidates() {
    for (int k = 0; k < used_; k += kLanes) {
      const auto output = [&](int i) {
        return sum_each([&](int k) { return units_[k].times(w_.out[i]); }, k) + w_.out_bias[i];
      };
      store(log_kept_ + k, load(log_probs_ + k) + output(0));
      store(log_added_ + k, output(1));
    }
    float top = log_rest_;
    for (int k = 0; k < count_; ++k) top = std::max(top, std::max(log_kept_[k], log_added_[k]));
    for (int k = 0; k < used_; k += kLanes) {
      store(kept_ + k, exp(load(log_kept_ + k) - top));
      store(added_ + k, exp(load(log_added_ + k) - top));
    }
    mass_ = std::exp(log_rest_ - top);
    for (int k = 0; k < count_; ++k) mass_ += kept_[k] + added_[k];
    log_mass_ = top + std::log(mass_);
  }

  // Writes the gradient of the network's own log-probabilities, and returns that of the context.
  Units gate_backward(int chosen, float* grad_log_probs, Weights<L>& grad) {
    float grad_out[2][kCandidates];
    for (int k = 0; k < used_; k += kLanes) {
      const Tokens place = (Tokens)lane_numbers() + k;
      const Vec probability = (load(kept_ + k) + load(added_ + k)) / mass_;
      const Vec grad_score = place == chosen ? probability - 1 : probability;
      const Vec kept_share = sigmoid(load(log_kept_ + k) - load(log_added_ + k));
      const Vec of_kept = place < count_ ? grad_score * kept_share : Vec{};
      const Vec of_added = place < count_ ? grad_score * (1 - kept_share) : Vec{};
      store(grad_out[0] + k, of_kept), grad.out_bias[0] += sum(of_kept);
      store(grad_out[1] + k, of_added), grad.out_bias[1] += sum(of_added);
    }
    // From here on `units_` holds their gradients.
    Units grad_context, by_log_prob, out[2];
    for (int k = 0; k < used_; ++k) {
      Units grad_units;
      for (int i = 0; i < 2; ++i)
        grad_units.add(grad_out[i][k], w_.out[i]), out[i].add(grad_out[i][k], units_[k]);
      for (int i = 0; i < kVectors; ++i)
        grad_units.parts[i] = units_[k].parts[i] > 0 ? grad_units.parts[i] : Vec{};
      grad_context.add(1, grad_units), by_log_prob.add(gate_input(k), grad_units);
      units_[k] = grad_units;
    }
    grad.by_log_prob.add(1, by_log_prob), grad.out[0].add(1, out[0]), grad.out[1].add(1, out[1]);
    for (const Occurrence* hit = hits_; hit != hits_ + hit_count_; ++hit) {
      const auto [features, candidate, slot] = *hit;
      const Units grad_units = units_[candidate];
      for (int i = 0; i < kSlotFeatures; ++i) grad.by_feature[slot][i].add(features[i], grad_units);
    }
    for (int k = 0; k < used_; k += kLanes) {
      const Vec of_input = sum_each([&](int k) { return units_[k].times(w_.by_log_prob); }, k);
      const Vec both = load(grad_out[0] + k) + of_input / 4;
      store(grad_log_probs + k, load(log_probs_ + k) == floor_ ? Vec{} : both);
    }
    return grad_context;
  }

  // Returns the gradient of the strength.
  float recency_backward(float* grad_recency, float* grad_gains) const {
    float grad_boosts[kRecent];
    std::fill(grad_boosts + recents_, grad_boosts + kRecent, 0.0f);
#pragma GCC unroll 4
    for (int rank = 0, count = recents_; rank < count; ++rank) {
      const Token token = recent_[rank];
      const float grad_logit = p_[token];
      grad_boosts[rank] = grad_logit * gains_[token];
      grad_gains[token] += grad_logit * boosts_[rank];
    }
    Vec grad_strength = {};
    for (int rank = 0; rank < kRecent; rank += kLanes) {
      grad_strength += load(grad_boosts + rank) * load(w_.recency + rank);
      store(grad_recency + rank, load(grad_recency + rank) + strength_ * load(grad_boosts + rank));
    }
    return sum(grad_strength);
  }

  struct Occurrence {
    Features features;
    int candidate, slot;
  };

  const Index vocab_, vectors_;
  const float floor_;
  const Weights<L>& w_;
  const float* const gains_;
  const Evidence<L> evidence_;
  const std::unique_ptr<Vec[]> storage_;
  float *const z_, *const p_;  // The logits with their recency, and their exponentials.
  Index row_;
  const T* next_;
  const Token *candidates_, *recent_;
  int count_, recents_, hit_count_;
  int used_;  // The candidates, up to a whole vector.
  float strength_, total_, log_total_, log_rest_, mass_, log_mass_;
  Units units_[kCandidates];
  float boosts_[kRecent], exps_[kCandidates], log_probs_[kCandidates];
  float log_kept_[kCandidates], log_added_[kCandidates], kept_[kCandidates], added_[kCandidates];
  Occurrence hits_[kCandidates * L::kSlots];
};

template <class L>
void run_gate(Index threads, bool is_bfloat16, Index rows, Index vocab, float floor,
              const float* all_weights, Evidence<L> evidence, const Index* targets,
              void* all_values, float* losses, float* grad_weights) {
  constexpr Index kWeights = Weights<L>::kSize, kContext = L::kGateRows;
  Weights<L> weights;  // A copy, so that its vectors are aligned.
  std::memcpy((void*)&weights, all_weights, kWeights * sizeof(float));
  with_storage(is_bfloat16, [&](auto zero) {
    using T = decltype(zero);
    for_blocks(rows, threads, [&](Index block, Index first, Index last) {
      Row<L, T> gate(vocab, floor, weights, all_weights + kWeights, evidence);
      Weights<L> grad;
      float* const own = grad_weights ? grad_weights + block * (kWeights + vocab) : nullptr;
      for (Index row = first; row < last; ++row) {
        T* const values = (T*)all_values + row * (vocab + kContext);
        if (targets && (targets[row] < 0 || targets[row] >= vocab)) {
          losses[row] = targets[row] < 0 ? 0 : NAN;
          std::fill_n(values, vocab + kContext, zero);
          continue;
        }
        if (row + 1 < last)
          prefetch(evidence.hits + row + 1, 1), prefetch(evidence.recent + row + 1, 1);
        gate.read(row, values);
        if (!targets) {
          gate.write_log_probs(values);
          continue;
        }
        losses[row] = gate.loss(targets[row]);
        if (own) gate.write_gradient(targets[row], values, grad, own + kWeights);
      }
      if (own) std::memcpy(own, &grad, kWeights * sizeof(float));
    });
  });
}

}  // namespace

// Each row of `values` has `vocab` logits and then the context. Without `targets`, the logits
// become log-probabilities. With them, `losses` is written as by `cross_entropy`. With
// `grad_weights` too, which has a row for each block of rows, `values` becomes its gradient.
EXPORT void recall_gate(Index threads, Index spec, Index is_bfloat16, Index rows, Index vocab,
                        double floor, const float* weights, const Token* candidates,
                        const Hit* hits, const float* summary, const Token* recent,
                        const Index* targets, void* values, float* losses, float* grad_weights) {
  with_layout(spec, [&](auto layout) {
    run_gate<decltype(layout)>(threads, is_bfloat16, rows, vocab, floor, weights,
                               {candidates, hits, summary, recent}, targets, values, losses,
                               grad_weights);
  });
}

}  // namespace fastweight
