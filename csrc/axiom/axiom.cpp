// Axiom's update rule, forward and backward. _axiom/rule/reference.py defines it.
//
// Every update is W ← keep·W + uκᵀ, and the passes over d×d matrices take nearly all the time. The
// forward kernel makes one for each token. The backward kernel stores no past W: the recurrence for
// G, the gradient of W, does not involve W, so it runs alone from the last token to the first, and
// then W is recomputed from the saved writes to finish the gradients of q and κ.
#include "axiom/token.h"
#include "common/parallel.h"

namespace fastweight::axiom {
namespace {

template <class T>
T* skip(T* pointer, Index count) {
  return pointer ? pointer + count : nullptr;
}

// One sequence, and by index those after it. `keep` is null without a gate; `saved` and `clamped`
// are null when no gradient is wanted.
struct Sequence {
  Index length, d;
  float eps;
  bool stabilize;
  const float *qkv, *rate, *keep, *state, *params;
  const bool* resets;
  float* saved;
  bool* clamped;
  float* final_state;

  Sequence operator[](Index b) const {
    const Index t = b * length;
    return {length, d, eps, stabilize, qkv + t * 3 * d, rate + t, skip(keep, t), state + b * d * d,
            params, resets + t, skip(saved, t * kSavedRows * padded(d)), skip(clamped, t),
            final_state + b * d * d};
  }

  Token token() const { return {d, eps, stabilize, keep != nullptr, params}; }
  const float* input(Index t) const { return qkv + t * 3 * d; }
  float kept(Index t) const { return keep ? keep[t] : 1; }
  float* saved_row(Index t, SavedRow row) const {
    return saved + (t * kSavedRows + row) * padded(d);
  }

  // Whether token t starts from a state that the token before it did not leave in `w`.
  bool restart(Index t, Matrix& w) const {
    if (resets[t]) w.set_identity();
    else if (t == 0) w.read(state);
    return resets[t] || t == 0;
  }

  // Updates `w` for token t and takes both products. Returns whether the limit was hit, which is
  // rare enough that the products are then simply taken again.
  bool advance(Index t, Matrix& w, Outer update, Product left, Product right,
               std::vector<Bits>* marks = nullptr) const {
    if (!stabilize) return w.pass<1>(left, right, kept(t), update);
    if (!w.pass<1, true>(left, right, kept(t), update)) return false;
    w.clamp(marks);
    w.pass<0>(left, right);
    return true;
  }
};

void forward(const Sequence& s, float* output) {
  Token token = s.token();
  Matrix w(s.d);
  Rows rows(2 * kSavedRows + 2, padded(s.d));
  float *q = rows[2 * kSavedRows], *unused = rows[2 * kSavedRows + 1];
  const auto at = [&](Index t, SavedRow row) {
    return s.saved && t < s.length ? s.saved_row(t, row) : rows[t % 2 * kSavedRows + row];
  };
  token.key(s.input(0) + s.d, at(0, kKey));
  for (Index t = 0; t < s.length; ++t) {
    token.pad(s.input(t), q);
    if (s.restart(t, w)) w.pass<0>({q, unused}, {at(t, kKey), at(t, kRecall)});
    token.write(s.input(t), at(t, kRecall), s.rate[t], s.kept(t), at(t, kWrite));
    if (t + 1 < s.length) token.key(s.input(t + 1) + s.d, at(t + 1, kKey));
    const bool clamped = s.advance(t, w, {at(t, kWrite), at(t, kKey)}, {q, at(t, kRead)},
                                   {at(t + 1, kKey), at(t + 1, kRecall)});
    if (s.clamped) s.clamped[t] = clamped;
    token.output(q, at(t, kRead), output + t * s.d);
  }
  w.write(s.final_state);
}

// `final_state` is null when the gradient is cut at every token, `state` when it is not wanted.
struct Gradients {
  const float *output, *final_state;
  float *qkv, *rate, *keep, *state, *params;

  Gradients of(Index b, const Sequence& s) const {
    const Index t = b * s.length, square = b * s.d * s.d;
    return {output + t * s.d, skip(final_state, square), qkv + t * 3 * s.d, rate + t,
            skip(keep, t), skip(state, square), params + b * (2 * s.d + 2)};
  }
};

class Backward {
 public:
  Backward(const Sequence& s, const Gradients& grad)
      : s_(s), grad_(grad), width_(padded(s.d)), token_(s.token()), matrix_(s.d), rows_(4, width_),
        d_sum_(s.length, width_), d_key_(s.length, width_), d_recall_(s.length + 1, width_) {}

  void run() {
    if (std::count(s_.clamped, s_.clamped + s_.length, true)) mark_clamped_entries();
    backpropagate();
    recompute_state();
    token_.parameter_gradients(grad_.params);
  }

 private:
  Outer update(Index t) const { return {s_.saved_row(t, kWrite), s_.saved_row(t, kKey)}; }

  void mark_clamped_entries() {
    for (Index t = 0; t < s_.length; ++t) {
      s_.restart(t, matrix_);
      s_.advance(t, matrix_, update(t), {zeros_, left_}, {zeros_, right_}, &marks_);
    }
  }

  void backpropagate() {
    Matrix& g = matrix_;
    const bool cut = !grad_.final_state;
    // The gate's gradient is <G, W> before the update. `overlap` follows that sum from token to
    // token by dot products, so W itself is not needed.
    double overlap = 0;
    if (!cut) {
      g.read(grad_.final_state);
      if (s_.keep)
        for (Index i = 0; i < s_.d * s_.d; ++i) overlap += grad_.final_state[i] * s_.final_state[i];
    }
    // What the next token adds to G waits for this token's pass.
    const Outer nothing = {zeros_, zeros_};
    Outer pending = nothing;
    float pending_keep = 1;
    float* const d_write = right_;
    for (Index t = s_.length - 1; t >= 0; --t) {
      const float *write = update(t).column, *key = update(t).row, *read = s_.saved_row(t, kRead);
      const float* recall = s_.saved_row(t, kRecall);
      token_.pad(s_.input(t), q_);
      token_.output_backward(q_, read, grad_.output + t * s_.d, d_sum_[t]);
      overlap += dot(d_sum_[t], read, width_);

      if (cut && !s_.clamped[t]) {
        // G is just q d_sumᵀ.
        const float along_key = dot(d_sum_[t], key, width_), along_write = dot(q_, write, width_);
        token_.fill(d_write, [&](Index j) { return along_key * load(q_ + j); });
        token_.fill(d_key_[t], [&](Index j) { return along_write * load(d_sum_[t] + j); });
      } else {
        if (cut) g.clear();
        const Product left = {write, d_key_[t]}, right = {key, d_write};
        g.pass<2>(left, right, pending_keep, pending, {q_, d_sum_[t]});
        if (s_.clamped[t]) {
          overlap -= g.drop_marked(marks_);
          g.pass<0>(left, right);
        }
      }
      overlap -= dot(d_write, write, width_);

      const auto d = token_.write_backward(s_.input(t), recall, s_.rate[t], s_.kept(t), d_write,
                                           d_recall_[t], grad_.qkv + t * 3 * s_.d);
      grad_.rate[t] = d.rate;
      if (s_.keep) grad_.keep[t] = d.keep + overlap / s_.keep[t];

      const bool ends_here = cut || s_.resets[t];
      if (ends_here && !cut) g.clear();
      overlap = ends_here ? 0 : overlap + dot(d_recall_[t], recall, width_);
      pending = ends_here ? nothing : Outer{d_recall_[t], key};
      pending_keep = s_.kept(t);
    }
    if (grad_.state) {
      g.pass<1>({zeros_, left_}, {zeros_, right_}, pending_keep, pending);
      g.write(grad_.state);
    }
  }

  void recompute_state() {
    Matrix& w = matrix_;
    for (Index t = 0; t < s_.length; ++t) {
      float* d_qkv = grad_.qkv + t * 3 * s_.d;
      if (s_.restart(t, w)) w.pass<0>({d_recall_[t], left_}, {zeros_, right_});
      token_.fill(left_, [&](Index j) { return load(left_ + j) + load(d_key_[t] + j); });
      token_.key_backward(s_.input(t) + s_.d, left_, d_qkv + s_.d);
      s_.advance(t, w, update(t), {d_recall_[t + 1], left_}, {d_sum_[t], right_});
      token_.emit(d_qkv, [&](Index j) { return load(d_sum_[t] + j) + load(right_ + j); });
    }
  }

  const Sequence s_;
  const Gradients grad_;
  const Index width_;
  Token token_;
  Matrix matrix_;
  std::vector<Bits> marks_;
  Rows rows_, d_sum_, d_key_, d_recall_;
  float *const zeros_ = rows_[0], *const q_ = rows_[1], *const left_ = rows_[2],
               *const right_ = rows_[3];
};

}  // namespace

EXPORT void axiom_forward(Index threads, Index batch, Index length, Index d, double eps,
                          Index stabilize, const float* qkv, const float* rate, const float* keep,
                          const float* state, const float* params, const bool* resets,
                          float* saved, bool* clamped, float* final_state, float* output) {
  const Sequence sequences = {length, d, float(eps), stabilize != 0, qkv, rate, keep, state,
                              params, resets, saved, clamped, final_state};
  parallel_for(batch, threads, [&](Index b) { forward(sequences[b], output + b * length * d); });
}

EXPORT void axiom_backward(Index threads, Index batch, Index length, Index d, double eps,
                           Index stabilize, const float* qkv, const float* rate, const float* keep,
                           const float* state, const float* params, const bool* resets,
                           float* saved, bool* clamped, float* final_state, const float* d_output,
                           const float* d_final_state, float* d_qkv, float* d_rate, float* d_keep,
                           float* d_state, float* d_params) {
  const Sequence sequences = {length, d, float(eps), stabilize != 0, qkv, rate, keep, state,
                              params, resets, saved, clamped, final_state};
  const Gradients gradients = {d_output, d_final_state, d_qkv, d_rate, d_keep, d_state, d_params};
  parallel_for(batch, threads,
               [&](Index b) { Backward(sequences[b], gradients.of(b, sequences)).run(); });
}

}  // namespace fastweight::axiom
