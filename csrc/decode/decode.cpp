// One token through the whole TTT network, as TTTNetwork.forward and the head compute it.
// For a single token the arithmetic takes less time than calling each operation from Python would.
#include <algorithm>
#include <memory>
#include <vector>

#include "common/parallel.h"
#include "common/simd.h"

namespace fastweight {

EXPORT void mixer_forward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                          const void* projected, const float* taps, const float* gate_bias,
                          const bool* resets, const float* history, const float* state, void* out,
                          float* new_history, float* new_state, float* checkpoints);
EXPORT void add_norm_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                             double probability, Index seed, const float* stream,
                             const void* branch, const float* weight, float* total, void* normed,
                             float* inverse_rms);
EXPORT void squared_relu_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                                 void* values);

namespace {

// Below this many multiplications, waking another thread costs more than it saves.
constexpr Index kWorthThreads = 1 << 19;

// A row of the table that _ops/decode/cpu.py builds.
struct Layer {
  const float *mixer_norm, *project, *taps, *gate_bias, *out, *mlp_norm, *up, *down;
  const float *history, *state;
  float *new_history, *new_state;
};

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

}  // namespace

// `width` is that of the mixer's output, and `hidden` that of the MLP's middle. Recall adds
// `blended` times its matrix to the input, unless that is null.
EXPORT void decode_token(Index threads, Index batch, Index layer_count, Index d, Index heads,
                         Index width, Index projected, Index hidden, Index vocab,
                         double embedding_scale, const Layer* layers, const float* embedding,
                         const float* norm, const Index* tokens, float* logits,
                         Index blended_size, const float* blended, const float* blend_matrix) {
  std::vector<float> stream(batch * d), total(batch * d), branch(batch * d), x(batch * d);
  std::vector<float> wide(batch * std::max(projected, hidden)), mixed(batch * width), rms(batch);
  const auto no_resets = std::make_unique<bool[]>(batch);
  const auto add_norm = [&](const float* weight) {
    add_norm_forward(1, false, batch, d, 0, 0, stream.data(), branch.data(), weight, total.data(),
                     x.data(), rms.data());
    stream.swap(total);
  };

  if (blended) multiply(threads, batch, d, blended_size, blend_matrix, blended, branch.data());
  for (Index b = 0; b < batch; ++b)
    for (Index j = 0; j < d; ++j)
      branch[b * d + j] += embedding[tokens[b] * d + j] * float(embedding_scale);
  for (const Layer* layer = layers; layer < layers + layer_count; ++layer) {
    add_norm(layer->mixer_norm);
    multiply(threads, batch, projected, d, layer->project, x.data(), wide.data());
    mixer_forward(1, false, batch, 1, heads, wide.data(), layer->taps, layer->gate_bias,
                  no_resets.get(), layer->history, layer->state, mixed.data(), layer->new_history,
                  layer->new_state, nullptr);
    multiply(threads, batch, d, width, layer->out, mixed.data(), branch.data());
    add_norm(layer->mlp_norm);
    multiply(threads, batch, hidden, d, layer->up, x.data(), wide.data());
    squared_relu_forward(1, false, batch, hidden, wide.data());
    multiply(threads, batch, d, hidden, layer->down, wide.data(), branch.data());
  }
  add_norm(norm);
  multiply(threads, batch, vocab, d, embedding, x.data(), logits);
}

}  // namespace fastweight
