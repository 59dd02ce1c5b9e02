// One token through the whole TTT network, as TTTNetwork.forward and the head compute it.
// For a single token the arithmetic takes less time than calling each operation from Python would.
#include <algorithm>
#include <memory>
#include <vector>

#include "common/rows.h"
#include "ttt_rule/activations.h"

namespace fastweight {

EXPORT void mixer_forward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                          const void* projected, const float* taps, const float* gate_bias,
                          const bool* resets, const float* history, const float* state, void* out,
                          float* new_history, float* new_state, float* checkpoints);
EXPORT void convolution_forward(Index threads, Index batch, Index length, Index channels,
                                const float* x, const float* taps, const float* bias,
                                const bool* resets, const float* history, float* out,
                                float* new_history);
EXPORT void ttt_rule_forward(Index threads, Index batch, Index length, Index heads, Index size,
                             Index hidden, Index mini_batch, Index interval, const float* q,
                             const float* k, const float* v, const float* rate, const float* scales,
                             const float* norm_weight, const float* norm_bias, const float* initial,
                             const bool* resets, const float* weights, const float* gradient_sum,
                             const Index* position, float* out, float* new_weights, float* new_sum,
                             Index* new_position, float* checkpoints);
EXPORT void add_norm_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                             double probability, Index seed, const float* stream,
                             const void* branch, const float* weight, float* total, void* normed,
                             float* inverse_rms);
EXPORT void squared_relu_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                                 void* values);

namespace {

// Below this many multiplications, waking another thread costs more than it saves.
constexpr Index kWorthThreads = 1 << 19;

// y [batch, rows] = x [batch, columns] times the transpose of weights [rows, columns].
void multiply(Index threads, Index batch, Index rows, Index columns, const float* weights,
              const float* x, float* y) {
  const Index whole = columns / kLanes * kLanes;
  if (batch * rows * columns < kWorthThreads) threads = 1;
  parallel_for((rows + kLanes - 1) / kLanes, threads, [&](Index block) {
    const Index first = block * kLanes;
    for (Index b = 0; b < batch; ++b) {
      const float* input = x + b * columns;
      Vec products[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const float* row = weights + std::min(first + i, rows - 1) * columns;
        Vec total{};
        for (Index j = 0; j < whole; j += kLanes) total += load(row + j) * load(input + j);
        if (const Index rest = columns - whole)
          total += load_some(row + whole, rest) * load_some(input + whole, rest);
        products[i] = total;
      }
      store_some(y + b * rows + first, sum_each([&](int i) { return products[i]; }), rows - first);
    }
  });
}

// The table that _ops/decode.py builds has a Block and then its mixer, for each layer.
enum class Mixer : Index { kDelta, kMiniBatch };

struct Block {
  Mixer mixer;
  Index hidden;
  const float *mixer_norm, *mlp_norm, *up, *down;
};

// A mixer's input and output, [batch, d].
struct Call {
  Index threads, batch, d;
  const bool* no_resets;
  const float* x;
  float* y;
};

struct Delta {
  const float *project, *taps, *gate_bias, *out;
  const float *history, *state;
  float *new_history, *new_state;
  Index heads, width;

  void run(const Call& call) const {
    const Index batch = call.batch, columns = 4 * width + 2 * heads;
    std::vector<float> projected(batch * columns), mixed(batch * width);
    multiply(call.threads, batch, columns, call.d, project, call.x, projected.data());
    mixer_forward(1, false, batch, 1, heads, projected.data(), taps, gate_bias, call.no_resets,
                  history, state, mixed.data(), new_history, new_state, nullptr);
    multiply(call.threads, batch, call.d, width, out, mixed.data(), call.y);
  }
};

// TTT-Linear or TTT-MLP, as MiniBatchTTT.forward computes them with `use_gate` and `share_qk`.
struct MiniBatch {
  const float *query, *value, *gate, *out, *query_taps, *query_bias, *key_taps, *key_bias;
  const float *post_norm_weight, *post_norm_bias, *rate_weight, *rate_bias, *largest_rate;
  const float *scales, *norm_weight, *norm_bias, *initial;
  const float *weights, *gradient_sum;
  const Index* position;
  const float* history;
  float *new_weights, *new_sum;
  Index* new_position;
  float* new_history;
  Index heads, size, hidden, mini_batch;

  void run(const Call& call) const {
    const Index batch = call.batch, d = call.d;
    std::vector<float> room(batch * (6 * d + heads));
    const auto part = [&](Index index) { return room.data() + index * batch * d; };
    float *shared = part(0), *q = part(1), *k = part(2), *v = part(3), *gates = part(4);
    float *mixed = part(5), *rate = part(6);
    multiply(call.threads, batch, d, d, query, call.x, shared);
    multiply(call.threads, batch, d, d, value, call.x, v);
    multiply(call.threads, batch, d, d, gate, call.x, gates);
    multiply(1, batch, heads, d, rate_weight, call.x, rate);
    for (Index i = 0; i < batch * heads; ++i)
      rate[i] = *largest_rate / (1 + std::exp(-rate[i] - rate_bias[i % heads]));
    convolution_forward(1, batch, 1, d, shared, query_taps, query_bias, call.no_resets, history, q,
                        new_history);
    convolution_forward(1, batch, 1, d, shared, key_taps, key_bias, call.no_resets, history, k,
                        new_history);
    // A token goes through the inner model about seven times.
    const bool is_large = 7 * batch * d * std::max(size, 2 * hidden) >= kWorthThreads;
    ttt_rule_forward(is_large ? call.threads : 1, batch, 1, heads, size, hidden, mini_batch,
                     mini_batch, q, k, v, rate, scales, norm_weight, norm_bias, initial,
                     call.no_resets, weights, gradient_sum, position, mixed, new_weights, new_sum,
                     new_position, nullptr);
    for (Index b = 0; b < batch; ++b) normalise_and_gate(d, gates + b * d, mixed + b * d);
    multiply(call.threads, batch, d, d, out, mixed, call.y);
  }

  void normalise_and_gate(Index d, const float* gates, float* row) const {
    double mean = 0, variance = 0;
    for (Index j = 0; j < d; ++j) mean += row[j];
    mean /= d;
    for (Index j = 0; j < d; ++j) variance += (row[j] - mean) * (row[j] - mean);
    const float centre = mean, scale = 1 / std::sqrt(variance / d + ttt::kNormEpsilon);
    for_lanes(d, LANES(j, n) {
      const Vec normed = scale * (load_some(row + j, n) - centre);
      const Vec affine =
          normed * load_some(post_norm_weight + j, n) + load_some(post_norm_bias + j, n);
      store_some(row + j, affine * ttt::Gelu(load_some(gates + j, n)).value(), n);
    });
  }
};

template <class Entry>
Entry take(const char*& table) {
  Entry entry;
  std::memcpy(&entry, table, sizeof entry);
  table += sizeof entry;
  return entry;
}

}  // namespace

// Recall adds `blended` times its matrix to the input, unless that is null.
EXPORT void decode_token(Index threads, Index batch, Index layers, Index d, Index vocab,
                         double embedding_scale, const char* table, const float* embedding,
                         const float* norm, const Index* tokens, float* logits,
                         Index blended_size, const float* blended, const float* blend_matrix) {
  std::vector<float> stream(batch * d), total(batch * d), branch(batch * d), x(batch * d);
  std::vector<float> wide, rms(batch);
  const auto no_resets = std::make_unique<bool[]>(batch);
  const Call call{threads, batch, d, no_resets.get(), x.data(), branch.data()};
  const auto add_norm = [&](const float* weight) {
    add_norm_forward(1, false, batch, d, 0, 0, stream.data(), branch.data(), weight, total.data(),
                     x.data(), rms.data());
    stream.swap(total);
  };

  if (blended) multiply(threads, batch, d, blended_size, blend_matrix, blended, branch.data());
  for (Index b = 0; b < batch; ++b)
    for (Index j = 0; j < d; ++j)
      branch[b * d + j] += embedding[tokens[b] * d + j] * float(embedding_scale);
  for (Index layer = 0; layer < layers; ++layer) {
    const auto block = take<Block>(table);
    add_norm(block.mixer_norm);
    block.mixer == Mixer::kDelta ? take<Delta>(table).run(call) : take<MiniBatch>(table).run(call);
    add_norm(block.mlp_norm);
    wide.resize(batch * block.hidden);
    multiply(threads, batch, block.hidden, d, block.up, x.data(), wide.data());
    squared_relu_forward(1, false, batch, block.hidden, wide.data());
    multiply(threads, batch, d, block.hidden, block.down, wide.data(), branch.data());
  }
  add_norm(norm);
  multiply(threads, batch, vocab, d, embedding, x.data(), logits);
}

}  // namespace fastweight
