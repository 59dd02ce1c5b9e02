// A pass of a quantised transformer of Llama's kind over some tokens of a tree.
// _model/pretrained/quantised_llama.py says what the arguments hold.
#include "llama/attention.h"

namespace fastweight {
namespace {

// So many tokens go through all the layers together, and their activations stay in the cache.
constexpr Index kMostRows = 96;

struct Llama {
  Index layers, width, padded_width, heads, kv_heads, head, capacity;
  float epsilon;
  const float *norms, *bias, *rotations;
  QuantisedMatrix qkv, attended, gate_and_up, down;
  float* cache;
};

// The tokens that a pass sees, with each one's parent before it.
struct Columns {
  const Index *slots, *parents;
};

class Pass {
 public:
  Pass(Index threads, const Llama& model, Columns columns, const Index* own, Index rows)
      : threads_(threads), m_(model), columns_(columns), own_(own), rows_(rows),
        stride_(parts_of(own[rows - 1] + 1, Attention::kKeys) * Attention::kKeys),
        positions_(rows, -1), unseen_(rows * stride_, -1e30f), scales_(rows),
        wide_(rows * std::max(m_.qkv.outputs, m_.gate_and_up.outputs)),
        narrow_(rows * std::max(m_.padded_width, m_.attended.inputs)),
        quantised_(rows * std::max({m_.padded_width, m_.attended.inputs, m_.down.inputs})) {
    for (Index row = 0; row < rows; ++row)
      for (Index column = own[row]; column >= 0; column = columns.parents[column])
        unseen_[row * stride_ + column] = 0, ++positions_[row];
  }

  // From the tokens' embeddings to the last layer's normalised output, in place.
  void run(float* stream) {
    for (Index layer = 0; layer < m_.layers; ++layer) {
      multiply(m_.qkv.layer(layer), wide_.data(), false,
               [&](Index row) { return normalised(stream, row, 2 * layer, narrow_.data()); });
      each_row([&](Index row) { rotate_and_keep(layer, row); });
      attend(layer);
      multiply(m_.attended.layer(layer), stream, true,
               [&](Index row) { return narrow_.data() + row * m_.attended.inputs; });
      multiply(m_.gate_and_up.layer(layer), wide_.data(), false,
               [&](Index row) { return normalised(stream, row, 2 * layer + 1, narrow_.data()); });
      multiply(m_.down.layer(layer), stream, true, [&](Index row) { return gated(row); });
    }
    for (Index row = 0; row < rows_; ++row) normalised(stream, row, 2 * m_.layers, stream);
  }

 private:
  template <class Task>
  void each_row(const Task& task) const {
    parallel_for(rows_, rows_ < 8 ? 1 : threads_, task);
  }

  template <class Input>
  void multiply(const QuantisedMatrix& matrix, float* out, bool adds, const Input& input_of) {
    each_row([&](Index row) {
      scales_[row] = quantise(input_of(row), matrix.inputs, &quantised_[row * matrix.inputs]);
    });
    QuantisedProduct{matrix, quantised_.data(), scales_.data(), out, adds}.run(threads_, rows_);
  }

  const float* normalised(const float* stream, Index row, Index norm, float* out) const {
    const Index size = m_.padded_width;
    const float *x = stream + row * size, *weight = m_.norms + norm * size;
    Vec squares = {};
    for (Index i = 0; i < size; i += kLanes) squares += load(x + i) * load(x + i);
    const float inverse = 1 / std::sqrt(sum(squares) / m_.width + m_.epsilon);
    for (Index i = 0; i < size; i += kLanes)
      store(out + row * size + i, load(x + i) * inverse * load(weight + i));
    return out + row * size;
  }

  const float* gated(Index row) {
    float* gate = &wide_[row * m_.gate_and_up.outputs];
    for (Index i = 0; i < m_.down.inputs; i += kLanes)
      store(gate + i, load(gate + i) * sigmoid(load(gate + i)) * load(gate + m_.down.inputs + i));
    return gate;
  }

  float* cache_of(Index layer, Index kv_head) const {
    return m_.cache + (layer * m_.kv_heads + kv_head) * m_.capacity * m_.head;
  }

  void rotate_and_keep(Index layer, Index row) {
    const Index half = m_.head / 2, slot = columns_.slots[own_[row]];
    const float* cosines = m_.rotations + positions_[row] * m_.head;
    for (Index h = 0; h < m_.heads + 2 * m_.kv_heads; ++h)
      for (Index i = 0; i < half; i += kLanes) {
        float* x = &wide_[row * m_.qkv.outputs + h * m_.head + i];
        const float* bias = m_.bias + layer * m_.qkv.outputs + h * m_.head + i;
        Vec a = load(x) + load(bias), b = load(x + half) + load(bias + half);
        const bool is_value = h >= m_.heads + m_.kv_heads;
        if (!is_value) {
          const Vec cosine = load(cosines + i), sine = load(cosines + half + i), first = a;
          a = a * cosine - b * sine, b = b * cosine + first * sine;
        }
        if (h < m_.heads) {
          store(x, a), store(x + half, b);
        } else {
          float* kept = cache_of(layer, (h - m_.heads) % m_.kv_heads) + slot * m_.head;
          store(kept + is_value * half + i, packed(a, b));
        }
      }
  }

  void attend(Index layer) {
    const Index sharing = m_.heads / m_.kv_heads, size = sharing * m_.head;
    const Index together = std::max<Index>(1, 6 * Attention::kQueries / sharing);
    parallel_queue(parts_of(rows_, together) * m_.kv_heads, threads_, [&](Index task) {
      const Index kv_head = task % m_.kv_heads, first = task / m_.kv_heads * together;
      const Index rows = std::min(together, rows_ - first);
      const Index room = rows * size + Attention::kQueries * m_.head;
      std::vector<float> queries(room), out(room);
      for (Index i = 0; i < rows; ++i)
        std::copy_n(&wide_[(first + i) * m_.qkv.outputs + kv_head * size], size, &queries[i * size]);
      const auto bias_of = [&](Index query) { return &unseen_[(first + query / sharing) * stride_]; };
      Attention{m_.head, cache_of(layer, kv_head), columns_.slots, own_[first + rows - 1] + 1}.run(
          queries.data(), rows * sharing, bias_of, out.data());
      for (Index i = 0; i < rows; ++i)
        std::copy_n(&out[i * size], size, &narrow_[(first + i) * m_.attended.inputs + kv_head * size]);
    });
  }

  const Index threads_;
  const Llama& m_;
  const Columns columns_;
  const Index* own_;
  const Index rows_, stride_;
  std::vector<Index> positions_;
  std::vector<float> unseen_, scales_, wide_, narrow_;
  std::vector<std::int16_t> quantised_;
};

}  // namespace

// `own` has each row's column, in rising order. All other columns have been read before.
EXPORT void llama_read(Index threads, Index layers, Index width, Index padded_width, Index heads,
                       Index kv_heads, Index head, Index units, double epsilon, const float* norms,
                       const float* bias, const float* rotations, const std::int8_t* qkv,
                       const float* qkv_scales, const std::int8_t* attended,
                       const float* attended_scales, const std::int8_t* gate_and_up,
                       const float* gate_and_up_scales, const std::int8_t* down,
                       const float* down_scales, Index capacity, float* cache, const Index* slots,
                       const Index* parents, Index rows, const Index* own, float* stream) {
  const Llama model{layers, width, padded_width, heads, kv_heads, head, capacity,
                    static_cast<float>(epsilon), norms, bias, rotations,
                    {qkv, qkv_scales, (heads + 2 * kv_heads) * head, padded_width},
                    {attended, attended_scales, padded_width, heads * head},
                    {gate_and_up, gate_and_up_scales, 2 * units, padded_width},
                    {down, down_scales, padded_width, units}, cache};
  for (Index first = 0; first < rows; first += kMostRows)
    Pass(threads, model, {slots, parents}, own + first, std::min(kMostRows, rows - first))
        .run(stream + first * padded_width);
}

EXPORT void quantised_product(Index threads, Index rows, Index outputs, Index inputs,
                              const std::int8_t* values, const float* scales, const float* x,
                              float* out) {
  std::vector<std::int16_t> quantised(rows * inputs);
  std::vector<float> row_scales(rows);
  for (Index row = 0; row < rows; ++row)
    row_scales[row] = quantise(x + row * inputs, inputs, &quantised[row * inputs]);
  QuantisedProduct{{values, scales, outputs, inputs}, quantised.data(), row_scales.data(), out, false}
      .run(threads, rows);
}

}  // namespace fastweight
