// The rule of TTT-Linear and TTT-MLP over whole sequences. _ops/ttt_rule/portable.py defines it,
// and gives the shapes.
//
// The forward pass keeps the fast weights once in `interval` tokens. The backward pass takes those
// intervals from the last to the first, and computes the mini-batches of each one again.
#include <deque>

#include "ttt_rule/mini_batch_gradient.h"

namespace fastweight::ttt {
namespace {

constexpr double kRotaryBase = 10000;

struct Inputs {
  Index batch, length, heads;
  Shape shape;
  Index interval;
  const float *q, *k, *v, *rate, *scales, *norm_weight, *norm_bias, *initial;
  const bool* resets;
  const float *weights, *gradient_sum;  // These and the next are null at the start of a text.
  const Index* position;

  Index checkpoints() const { return (length - 1) / interval; }
};

// The tokens of one mini-batch that lie in this call.
struct Span {
  Index first, count, position;
  bool is_fresh, is_finished;
};

class Rotary {
 public:
  explicit Rotary(const Shape& shape) : turns_(shape.size, shape.tokens + kLanes) {
    for (Index i = 0; i < shape.size; i += 2) {
      const double angle = std::pow(kRotaryBase, -double(i) / shape.size);
      const double step_cos = std::cos(angle), step_sin = std::sin(angle);
      double cos = 1, sin = 0;
      for (Index position = 0; position < shape.tokens; ++position) {
        turns_[i][position] = cos, turns_[i + 1][position] = sin;
        const double next_cos = cos * step_cos - sin * step_sin;
        sin = sin * step_cos + cos * step_sin, cos = next_cos;
      }
    }
  }

  // A `direction` of -1 turns back, which is also the backward pass.
  void rotate(Matrix& x, const Span& span, float direction) const {
    for_features(turns_.rows / 2, span.count, [&](Index pair, Index t) {
      const Vec cos = load(turns_[2 * pair] + span.position + t);
      const Vec sin = direction * load(turns_[2 * pair + 1] + span.position + t);
      const Vec even = x(2 * pair, t), odd = x(2 * pair + 1, t);
      x(2 * pair, t) = even * cos - odd * sin;
      x(2 * pair + 1, t) = odd * cos + even * sin;
    });
  }

 private:
  Matrix turns_;
};

// What both passes need to read one head of one sequence. A thread uses it for task after task.
struct Head {
  const Inputs& in;
  const Shape shape;
  const Index weight_count;
  const Rotary rotary;
  std::vector<float> scales;
  Queries queries;
  Layers sums;
  Matrix flipped;
  std::vector<Span> spans;
  Index task = 0, sequence = 0, head = 0;

  explicit Head(const Inputs& inputs)
      : in(inputs),
        shape(in.shape),
        weight_count(shape.count_weights()),
        rotary(shape),
        scales(shape.tokens + kLanes),
        queries(shape),
        sums(Layers::weights(shape)),
        flipped(shape.tokens, std::max(shape.size, shape.hidden)) {
    std::copy_n(in.scales, shape.tokens, scales.begin());
  }

  void begin(Index new_task) {
    task = new_task, sequence = task / in.heads, head = task % in.heads;
    const bool* resets = in.resets + sequence * in.length;
    const Index size = shape.tokens;
    Index position = in.position ? (in.position[sequence] % size + size) % size : 0;
    spans.clear();
    for (Index t = 0; t < in.length; ++t, position = position + 1 == size ? 0 : position + 1) {
      const bool is_fresh = resets[t] || (t == 0 && !in.weights);
      if (is_fresh) position = 0;
      if (t == 0 || position == 0) spans.push_back({t, 0, position, is_fresh, false});
      ++spans.back().count;
      spans.back().is_finished = position == size - 1;
    }
    if (sums_of(spans[0])) sums.read(own(in.gradient_sum));
  }

  template <class Float>
  Float* own(Float* state) const {
    return state + task * weight_count;
  }

  template <class Float>
  Float* checkpoint(Float* all, Index interval) const {
    return all + (task * in.checkpoints() + interval - 1) * weight_count;
  }

  Norm norm() const {
    return {in.norm_weight + head * shape.size, in.norm_bias + head * shape.size};
  }

  const float* initial() const { return in.initial + head * weight_count; }
  float last_scale() const { return scales[shape.tokens - 1]; }
  Index at(Index t) const { return (sequence * in.length + t) * in.heads + head; }

  // Only a call's first mini-batch can have begun in an earlier call.
  const Layers* sums_of(const Span& span) const {
    return span.first || span.is_fresh ? nullptr : &sums;
  }

  void gather(const float* from, const Span& span, Matrix& to) const {
    transpose(from + at(span.first) * shape.size, in.heads * shape.size, span.count, shape.size,
              to[0], to.stride, whole_vectors(span.count));
  }

  void scatter(const Matrix& from, const Span& span, float* to) const {
    transpose(from[0], from.stride, shape.size, span.count, to + at(span.first) * shape.size,
              in.heads * shape.size, shape.size);
  }

  // A head's values lie far apart from token to token, which no processor foresees.
  void prefetch_span(const Span& span, std::initializer_list<const float*> tensors) const {
    for (const float* tensor : tensors)
      for (Index t = 0; t < span.count; ++t)
        prefetch(tensor + at(span.first + t) * shape.size, shape.size);
  }

  template <bool ForBackward>
  void learn(Keys& keys, const Span& span) const {
    keys.count = span.count;
    gather(in.k, span, keys.inputs[0]);
    rotary.rotate(keys.inputs[0], span, 1);
    gather(in.v, span, keys.loss.residual);
    for_features(shape.size, span.count, [&](Index i, Index t) {
      keys.loss.residual(i, t) -= keys.inputs[0](i, t);
    });
    keys.rates.clear();
    for (Index t = 0; t < span.count; ++t) keys.rates[0][t] = in.rate[at(span.first + t)];
    keys.find_errors<ForBackward>(norm());
  }

  template <bool ForBackward>
  void read(const Keys& keys, const Span& span) {
    gather(in.q, span, queries.inputs[0]);
    rotary.rotate(queries.inputs[0], span, 1);
    queries.read<ForBackward>(keys, sums_of(span), &scales[span.position]);
  }
};

struct Outputs {
  float *out, *weights, *gradient_sum;
  Index* position;
  float* checkpoints;
};

struct Forward : Head {
  const Outputs& results;
  Keys keys;

  Forward(const Inputs& inputs, const Outputs& outputs)
      : Head(inputs), results(outputs), keys(shape) {}

  void run() {
    Index kept = 0;
    if (!spans[0].is_fresh) keys.weights.read(own(in.weights));
    for (const Span& span : spans) {
      if (&span != &spans.back()) prefetch_span((&span)[1], {in.k, in.v, in.q, results.out});
      if (span.is_fresh) keys.weights.read(initial());
      if (span.first / in.interval > kept)
        keys.weights.write(checkpoint(results.checkpoints, ++kept));
      learn<false>(keys, span);
      read<false>(keys, span);
      write_outputs(span);
      if (span.is_finished) keys.step(keys.weights, sums_of(span), last_scale(), flipped);
    }
    // No mini-batch may have begun in the last interval.
    if (kept < in.checkpoints()) keys.weights.write(checkpoint(results.checkpoints, ++kept));

    const Span& last = spans.back();
    keys.weights.write(own(results.weights));
    if (last.is_finished) {
      std::fill_n(own(results.gradient_sum), weight_count, 0.0f);
    } else {
      keys.add_gradients(sums, sums_of(last), 1, flipped);
      sums.write(own(results.gradient_sum));
    }
    if (head == 0) results.position[sequence] = (last.position + last.count) % shape.tokens;
  }

  void write_outputs(const Span& span) {
    const Norm affine = norm();
    Matrix& out = queries.normed;
    for_features(shape.size, span.count, [&](Index i, Index t) {
      out(i, t) = queries.inputs[0](i, t) + affine.weight[i] * out(i, t) + affine.bias[i];
    });
    scatter(out, span, results.out);
  }
};

// `scales`, the norm's two and `initial` are per sequence and head, and the caller sums them.
struct Gradients {
  const float *checkpoints, *out;
  const float *final_weights, *final_sum;  // Null if nothing depends on them.
  float *q, *k, *v, *rate, *scales, *norm_weight, *norm_bias, *initial, *weights, *gradient_sum;
};

struct Backward : Head {
  const Gradients& grads;
  std::deque<Keys> replayed;
  MiniBatchGradient grad;
  Matrix grad_out;
  std::vector<float> grad_scales;
  bool has_weight_gradient = false;

  Backward(const Inputs& inputs, const Gradients& gradients)
      : Head(inputs), grads(gradients), grad(shape), grad_out(shape.size, shape.tokens) {}

  void run() {
    grad_scales.assign(scales.size(), 0.0f);
    grad.norm.weight.clear(), grad.norm.bias.clear();
    std::fill_n(own(grads.initial), weight_count, 0.0f);
    has_weight_gradient = grads.final_weights;
    has_weight_gradient ? grad.weights.read(own(grads.final_weights)) : grad.weights.zero();

    for (std::size_t end = spans.size(), begin = end; end > 0; end = begin) {
      const Index interval = spans[end - 1].first / in.interval;
      while (begin > 0 && spans[begin - 1].first / in.interval == interval) --begin;
      replay(begin, end, interval ? checkpoint(grads.checkpoints, interval) : nullptr);
      for (std::size_t s = end; s-- > begin;) {
        if (s > 0) prefetch_span(spans[s - 1], {in.q, grads.out, grads.q, grads.k, grads.v});
        back_through(replayed[s - begin], spans[s]);
      }
    }
    write_totals();
  }

  void replay(std::size_t begin, std::size_t end, const float* kept) {
    while (replayed.size() < end - begin) replayed.emplace_back(shape);
    for (std::size_t s = begin; s < end; ++s) {
      if (s + 1 < end) prefetch_span(spans[s + 1], {in.k, in.v});
      Keys& keys = replayed[s - begin];
      if (spans[s].is_fresh)
        keys.weights.read(initial());
      else if (s == begin)
        keys.weights.read(kept ? kept : own(in.weights));
      else
        replayed[s - begin - 1].step(keys.weights, sums_of(spans[s - 1]), last_scale(), flipped);
      learn<true>(keys, spans[s]);
    }
  }

  void back_through(const Keys& keys, const Span& span) {
    back_through_update(keys, span);
    read<true>(keys, span);
    const Norm affine = norm();
    gather(grads.out, span, grad_out);
    for_features(shape.size, span.count, [&](Index i, Index t) {
      grad.norm.weight(i, 0) += grad_out(i, t) * queries.normed(i, t);
      grad.norm.bias(i, 0) += grad_out(i, t);
      grad.outputs.back()(i, t) = affine.weight[i] * grad_out(i, t);
    });
    grad.through_queries(keys, queries, sums_of(span), &scales[span.position],
                         &grad_scales[span.position]);
    grad.through_keys(keys, affine);
    write_token_gradients(span);

    has_weight_gradient = !span.is_fresh;
    if (span.is_fresh) grad.weights.add_to(own(grads.initial)), grad.weights.zero();
  }

  // The mini-batch's gradients went into the next weights, or into the sum that the call returned.
  void back_through_update(const Keys& keys, const Span& span) {
    const Layers* total = span.is_finished && has_weight_gradient ? &grad.weights : nullptr;
    if (!span.is_finished && &span == &spans.back() && grads.final_sum) {
      grad.sums.read(own(grads.final_sum));
      total = &grad.sums;
    }
    const float scale = span.is_finished ? -last_scale() : 1;
    float grad_scale = grad.through_update(keys, total, scale);
    for (int l = 0; sums_of(span) && l < shape.depth(); ++l)
      for (Index i = 0; i < sums[l].rows; ++i)
        for (Index j = 0; j < sums[l].columns; ++j) {
          const float upstream = total ? (*total)[l][i][j] : 0;
          grad_scale += upstream * sums[l][i][j];
          grad.sums[l][i][j] = scale * upstream;
        }
    if (span.is_finished) grad_scales[shape.tokens - 1] -= grad_scale;
  }

  void write_token_gradients(const Span& span) {
    Matrix &q = grad.query_inputs[0], &k = grad.key_inputs[0], &target = grad.errors.back();
    for_features(shape.size, span.count, [&](Index i, Index t) {
      q(i, t) += grad_out(i, t);
      k(i, t) -= target(i, t);
    });
    rotary.rotate(q, span, -1), rotary.rotate(k, span, -1);
    scatter(q, span, grads.q), scatter(k, span, grads.k), scatter(target, span, grads.v);
    for (Index t = 0; t < span.count; ++t) grads.rate[at(span.first + t)] = grad.rates[0][t];
  }

  void write_totals() {
    std::copy_n(grad_scales.begin(), shape.tokens, grads.scales + task * shape.tokens);
    for (Index i = 0; i < shape.size; ++i) {
      grads.norm_weight[task * shape.size + i] = sum(grad.norm.weight(i, 0));
      grads.norm_bias[task * shape.size + i] = sum(grad.norm.bias(i, 0));
    }
    if (!in.weights) return;
    if (!sums_of(spans[0])) grad.sums.zero();
    grad.weights.write(own(grads.weights));
    grad.sums.write(own(grads.gradient_sum));
  }
};

template <class Pass, class Results>
void run_tasks(Index threads, const Inputs& in, const Results& results) {
  const Index tasks = in.batch * in.heads, parts = std::min(tasks, threads);
  parallel_for(parts, threads, [&](Index part) {
    Pass pass(in, results);
    for (Index task = tasks * part / parts; task < tasks * (part + 1) / parts; ++task)
      pass.begin(task), pass.run();
  });
}

}  // namespace

EXPORT void ttt_rule_forward(Index threads, Index batch, Index length, Index heads, Index size,
                             Index hidden, Index mini_batch, Index interval, const float* q,
                             const float* k, const float* v, const float* rate, const float* scales,
                             const float* norm_weight, const float* norm_bias, const float* initial,
                             const bool* resets, const float* weights, const float* gradient_sum,
                             const Index* position, float* out, float* new_weights, float* new_sum,
                             Index* new_position, float* checkpoints) {
  const Inputs in{batch, length, heads, {size, hidden, mini_batch}, interval, q, k, v, rate, scales,
                  norm_weight, norm_bias, initial, resets, weights, gradient_sum, position};
  run_tasks<Forward>(threads, in, Outputs{out, new_weights, new_sum, new_position, checkpoints});
}

EXPORT void ttt_rule_backward(
    Index threads, Index batch, Index length, Index heads, Index size, Index hidden,
    Index mini_batch, Index interval, const float* q, const float* k, const float* v,
    const float* rate, const float* scales, const float* norm_weight, const float* norm_bias,
    const float* initial, const bool* resets, const float* weights, const float* gradient_sum,
    const Index* position, const float* checkpoints, const float* grad_out,
    const float* grad_final_weights, const float* grad_final_sum, float* grad_q, float* grad_k,
    float* grad_v, float* grad_rate, float* grad_scales, float* grad_norm_weight,
    float* grad_norm_bias, float* grad_initial, float* grad_weights, float* grad_sum) {
  const Inputs in{batch, length, heads, {size, hidden, mini_batch}, interval, q, k, v, rate, scales,
                  norm_weight, norm_bias, initial, resets, weights, gradient_sum, position};
  const Gradients grads{checkpoints, grad_out, grad_final_weights, grad_final_sum, grad_q, grad_k,
                        grad_v, grad_rate, grad_scales, grad_norm_weight, grad_norm_bias,
                        grad_initial, grad_weights, grad_sum};
  run_tasks<Backward>(threads, in, grads);
}

}  // namespace fastweight::ttt
