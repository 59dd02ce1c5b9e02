// The loss of a whole stack of delta blocks, and its gradients. _model/block_stack.py defines it.
//
// A thread takes a group of sequences from the embedding to the loss and back again, so that their
// activations stay in its cache and it never waits for another. Then it takes the next free group.
#include <utility>

#include "add_norm/dropout.h"
#include "common/kernels.h"
#include "common/recurrence.h"
#include "head/cross_entropy.h"
#include "stack_loss/stack.h"

namespace fastweight::stack {
namespace {

// Fewer would not repay fetching the weights, and more would fall out of the cache.
constexpr Index kTokensInAGroup = 128;
constexpr Index kHeadSize = 32;

// Rows that lie a multiple of 512 bytes apart would compete for a few sets of the cache.
Index spaced(Index width) { return width % 128 ? width : width + 16; }

struct NormActivations {
  Floats total, normed, inverse_rms;

  NormActivations(Index rows, Index d) : total(rows * d), normed(rows * d), inverse_rms(rows) {}
};

struct BlockActivations {
  NormActivations mixer_norm, mlp_norm;
  Floats projected, checkpoints, mixed, hidden;

  BlockActivations(const Block& block, Index sequences, Index length)
      : mixer_norm(sequences * length, block.up.inputs),
        mlp_norm(sequences * length, block.up.inputs),
        projected(sequences * length * block.project.outputs),
        checkpoints(sequences * count_chunks(length) * block.out.inputs * kHeadSize),
        mixed(sequences * length * block.out.inputs),
        hidden(sequences * length * spaced(block.up.outputs)) {}
};

// One thread's memory, and the group that it is working on.
class Worker {
 public:
  Worker(Stack& stack, const Batch& batch, Index group_size)
      : stack_(stack),
        batch_(batch),
        group_size_(group_size),
        most_rows_(group_size * batch.length),
        d_(stack.head.inputs),
        first_block_(stack.blocks[0]),
        width_(first_block_.out.inputs),
        history_size_(group_size * first_block_.taps.size),
        state_size_(group_size * width_ * kHeadSize),
        last_norm_(most_rows_, d_),
        resets_(new bool[most_rows_]),
        branch_(most_rows_ * d_),
        grad_stream_(most_rows_ * d_),
        grad_normed_(most_rows_ * d_),
        blended_(most_rows_ * stack.blended_width()),
        wide_(most_rows_ * std::max(spaced(stack.head.outputs), first_block_.project.outputs)),
        scratch_(packed::scratch_size(stack.options.arithmetic, most_rows_, stack.widest())),
        zeros_(state_size_ + history_size_),
        carried_(state_size_ + history_size_),
        inputs_(stack.options.arithmetic, most_rows_,
                std::max({first_block_.down.inputs, width_, d_, stack.blended_width()})) {
    std::fill_n(+zeros_, state_size_ + history_size_, 0.0f);
    for (const Block& block : stack.blocks) kept_.emplace_back(block, group_size, batch.length);
  }

  void run(Index group) {
    group_ = group, first_ = group * most_rows_;
    sequences_ = std::min(group_size_, batch_.sequences - group * group_size_);
    rows_ = sequences_ * batch_.length;
    const Index layers = kept_.size();
    embed();
    const float* stream = nullptr;
    for (Index layer = 0; layer < layers; ++layer) stream = block_forward(layer, stream);
    norm_forward(2 * layers, stream, stack_.norm, last_norm_);
    head_loss();
    norm_backward(2 * layers, nullptr, stack_.norm, last_norm_);
    for (Index layer = layers - 1; layer >= 0; --layer) block_backward(layer);
    embed_backward();
  }

 private:
  void forward(Linear& linear, packed::View x, packed::Result y) const {
    packed::multiply(x, rows_, linear.factor(false), y, scratch_);
  }

  // `grad_x` may lie where `x` does.
  void backward(Linear& linear, packed::View x, packed::View grad_y, packed::Result grad_x) {
    inputs_.pack(x, rows_, linear.inputs);
    linear.gradient.add(group_, [&](float* to, bool adds) {
      packed::multiply({grad_y.values, grad_y.stride, true}, linear.outputs, inputs_,
                       {to, linear.inputs, adds ? packed::kAdd : packed::kStore}, scratch_);
    });
    packed::multiply(grad_y, rows_, linear.factor(true), grad_x, scratch_);
  }

  // Zeros for `count` parts of a vector's gradient.
  float* partial_sums(Index count, Index size) {
    partial_sums_.assign(count * size, 0);
    return partial_sums_.data();
  }

  void embed() {
    const float scale = std::sqrt(float(d_));
    for (Index row = 0; row < rows_; ++row) {
      const Index token = batch_.tokens[first_ + row];
      resets_[row] = token == batch_.start_token;
      for_lanes(
          d_, LANES(j, n) {
            store_some(branch_ + row * d_ + j,
                       scale * load_some(stack_.head.value + token * d_ + j, n), n);
          });
    }
    if (!stack_.recall) return;
    const AnyEvidence found = batch_.evidence.from(first_);
    recall_blend_forward(1, found.spec, false, rows_, batch_.vocab, d_, stack_.head.value,
                         stack_.recall->trust.value, found.candidates, found.hits, found.summary,
                         blended_);
    forward(stack_.recall->into, {blended_, stack_.blended_width()}, {branch_, d_, packed::kAdd});
  }

  void embed_backward() {
    std::copy_n(+branch_, rows_ * d_, batch_.grad_input + first_ * d_);
    if (const Index width = stack_.blended_width())
      backward(stack_.recall->into, {blended_, width}, {branch_, d_},
               {batch_.grad_blended + first_ * width, width});
  }

  Index seed_of(Index norm) const {
    return batch_.seeds ? Dropout::seed_from(batch_.seeds[norm], first_ * d_) : 0;
  }

  // Adds `branch_` to the stream.
  void norm_forward(Index norm, const float* stream, const Vector& weight, NormActivations& kept) {
    add_norm_forward(1, false, rows_, d_, batch_.dropout, seed_of(norm), stream, branch_,
                     weight.value, kept.total, kept.normed, kept.inverse_rms);
  }

  // Takes `grad_normed_`, and leaves the branch's gradient in `branch_`.
  void norm_backward(Index norm, const float* grad_total, Vector& weight, NormActivations& kept) {
    const Index blocks = parts_of(rows_, kBlock);
    float* const sums = partial_sums(blocks, d_);
    add_norm_backward(1, false, rows_, d_, batch_.dropout, seed_of(norm), kept.total, weight.value,
                      kept.inverse_rms, grad_total, grad_normed_, grad_stream_, branch_, sums);
    weight.gradient.add_rows(group_, sums, blocks);
  }

  const float* block_forward(Index layer, const float* stream) {
    Block& block = stack_.blocks[layer];
    BlockActivations& kept = kept_[layer];
    const Index hidden = spaced(block.up.outputs);
    norm_forward(2 * layer, stream, block.mixer_norm, kept.mixer_norm);
    forward(block.project, {kept.mixer_norm.normed, d_}, {kept.projected, block.project.outputs});
    mixer_forward(1, false, sequences_, batch_.length, width_ / kHeadSize, kept.projected,
                  block.taps.value, block.gate_bias.value, resets_.get(), zeros_, zeros_,
                  kept.mixed, carried_, carried_ + history_size_, kept.checkpoints);
    forward(block.out, {kept.mixed, width_}, {branch_, d_});
    norm_forward(2 * layer + 1, kept.mixer_norm.total, block.mlp_norm, kept.mlp_norm);
    forward(block.up, {kept.mlp_norm.normed, d_}, {kept.hidden, hidden, packed::kSquaredRelu});
    forward(block.down, {kept.hidden, hidden}, {branch_, d_});
    return kept.mlp_norm.total;
  }

  void block_backward(Index layer) {
    Block& block = stack_.blocks[layer];
    BlockActivations& kept = kept_[layer];
    const Index hidden = spaced(block.up.outputs);
    backward(block.down, {kept.hidden, hidden}, {branch_, d_},
             {kept.hidden, hidden, packed::kSquaredReluBackward});
    backward(block.up, {kept.mlp_norm.normed, d_}, {kept.hidden, hidden}, {grad_normed_, d_});
    norm_backward(2 * layer + 1, grad_stream_, block.mlp_norm, kept.mlp_norm);
    backward(block.out, {kept.mixed, width_}, {branch_, d_}, {kept.mixed, width_});

    std::fill_n(+carried_, state_size_ + history_size_, 0.0f);
    float* const grad_taps = partial_sums(sequences_, block.taps.size + block.gate_bias.size);
    float* const grad_gate_bias = grad_taps + sequences_ * block.taps.size;
    mixer_backward(1, false, sequences_, batch_.length, width_ / kHeadSize, kept.projected,
                   block.taps.value, block.gate_bias.value, resets_.get(), zeros_, kept.checkpoints,
                   kept.mixed, carried_, carried_ + history_size_, wide_, grad_taps,
                   grad_gate_bias);
    block.taps.gradient.add_rows(group_, grad_taps, sequences_);
    block.gate_bias.gradient.add_rows(group_, grad_gate_bias, sequences_);

    backward(block.project, {kept.mixer_norm.normed, d_}, {wide_, block.project.outputs},
             {grad_normed_, d_});
    norm_backward(2 * layer, grad_stream_, block.mixer_norm, kept.mixer_norm);
  }

  void head_loss() {
    const Index stride = stack_.recall ? stack_.head.outputs : spaced(stack_.head.outputs);
    const Index* const targets = batch_.targets + first_;
    float* const losses = batch_.losses + first_;
    forward(stack_.head, {last_norm_.normed, d_}, {wide_, stride});
    if (stack_.recall) {
      Vector& gate = stack_.recall->gate;
      const Index blocks = parts_of(rows_, kBlock);
      float* const sums = partial_sums(blocks, gate.size);
      const AnyEvidence found = batch_.evidence.from(first_);
      recall_gate(1, found.spec, false, rows_, batch_.vocab, batch_.gate_floor, gate.value,
                  found.candidates, found.hits, found.summary, found.recent, targets, wide_, losses,
                  sums);
      apply_scale(sums, blocks * gate.size);
      gate.gradient.add_rows(group_, sums, blocks);
    } else {
      const Floats weights(batch_.vocab + kLanes);
      for (Index row = 0; row < rows_; ++row)
        losses[row] =
            row_cross_entropy(wide_ + row * stride, batch_.vocab, targets[row], true, weights);
    }
    // The scale goes on the narrow side of both products, which is less work than on the logits.
    apply_scale(last_norm_.normed, rows_ * d_);
    backward(stack_.head, {last_norm_.normed, d_}, {wide_, stride}, {grad_normed_, d_});
    apply_scale(grad_normed_, rows_ * d_);
  }

  void apply_scale(float* values, Index size) const {
    const float scale = batch_.scale;
    for (Index i = 0; i < size; ++i) values[i] *= scale;
  }

  Stack& stack_;
  const Batch& batch_;
  const Index group_size_, most_rows_, d_;
  const Block& first_block_;  // All have the same sizes.
  const Index width_, history_size_, state_size_;
  Index group_ = 0, first_ = 0, sequences_ = 0, rows_ = 0;

  std::vector<BlockActivations> kept_;
  NormActivations last_norm_;
  const std::unique_ptr<bool[]> resets_;
  const Floats branch_, grad_stream_, grad_normed_, blended_;
  const Floats wide_;             // The logits, and later the gradient of a mixer's projection.
  const Floats scratch_;          // Of the products.
  const Floats zeros_, carried_;  // A mixer's history and state, before and after the sequence.
  packed::Right inputs_;
  std::vector<float> partial_sums_;
};

// The head's gradient is complete by now, and that of the embedding is added to it.
void add_embedding_gradient(Index threads, const Stack& stack, const Batch& batch,
                            float* gradient) {
  const Index rows = batch.sequences * batch.length, d = stack.head.inputs;
  const float scale = std::sqrt(float(d));
  // Each token's sum belongs to one thread, and goes in the order of the rows.
  parallel_for(threads, threads, [&](Index part) {
    for (Index row = 0; row < rows; ++row) {
      if (std::uint32_t(batch.tokens[row]) % std::uint32_t(threads) != part) continue;
      float* const to = gradient + batch.tokens[row] * d;
      for_lanes(d, LANES(j, n) {
        const Vec term = load_some(batch.grad_input + row * d + j, n);
        store_some(to + j, load_some(to + j, n) + scale * term, n);
      });
    }
  });
  if (!stack.recall) return;
  const Parameter& trust = stack.recall->trust;
  const Index blocks = parts_of(rows, kBlock);
  const Floats sums(blocks * trust.rows);
  recall_blend_backward(threads, batch.evidence.spec, false, rows, batch.vocab, d,
                        stack.head.value, trust.value, batch.evidence.candidates,
                        batch.evidence.hits, batch.grad_blended, gradient, sums);
  OrderedSum(trust.gradient, trust.rows, stack.options.adds).add_rows(0, sums, blocks);
}

}  // namespace

// What lasts from one pass to the next: the caller's blocks, and then each thread's.
using KeptMemory = std::deque<Recycler>;

EXPORT void stack_release(Index, KeptMemory** kept) { delete std::exchange(*kept, nullptr); }

// Writes each token's loss, and gives the parameters in `table` the gradients of `scale` times
// their sum. The sequences start from an empty state. Without recall, the evidence is null.
// `*kept` is null at first. If memory `ran_out`, the results are of no use.
EXPORT void stack_loss(Index threads, Index is_bfloat16, Index layers, Index vocab,
                       Index start_token, double dropout, Index spec, double gate_floor,
                       const Parameter* table, Index adds, double scale, Index sequences,
                       Index length, const Index* seeds, const Index* tokens, const Index* targets,
                       const Token* candidates, const Hit* hits, const float* summary,
                       const Token* recent, KeptMemory** kept, float* losses, bool* ran_out) try {
  KeptMemory& recyclers = *(*kept ? *kept : *kept = new KeptMemory);
  while (Index(recyclers.size()) <= threads) recyclers.emplace_back();
  const Recycler::Use use(recyclers[0]);
  Stack stack(table, layers, candidates, {packed::arithmetic_for(is_bfloat16), bool(adds)});
  const Index rows = sequences * length, d = stack.head.inputs;
  const Floats grad_input(rows * d), grad_blended(rows * stack.blended_width());
  const AnyEvidence evidence{spec, candidates, hits, summary, recent};
  const Batch batch{sequences, length, vocab,   start_token, dropout, gate_floor, scale,
                    seeds,     tokens, targets, evidence,    losses,  grad_input, grad_blended};

  const std::vector<Linear*> matrices = stack.matrices();
  const Index group_size = std::min(sequences, parts_of(kTokensInAGroup, length));
  const Index groups = parts_of(sequences, group_size);
  std::atomic<Index> packed{0}, taken{0};
  std::atomic<bool> has_failed{false};
  parallel_for(std::min(groups, threads), threads, [&](Index thread) {
    const Recycler::Use use(recyclers[1 + thread]);
    try {
      for (Index i; (i = packed++) < 2 * Index(matrices.size());) matrices[i / 2]->factor(i % 2);
      Worker worker(stack, batch, group_size);
      for (Index group; (group = taken++) < groups;) worker.run(group);
    } catch (const std::bad_alloc&) {  // No exception may leave a thread, nor reach Python.
      has_failed = true, taken = groups;
    }
  });
  *ran_out = has_failed;
  if (!has_failed) add_embedding_gradient(threads, stack, batch, table[0].gradient);
} catch (const std::bad_alloc&) {
  *ran_out = true;
}

}  // namespace fastweight::stack
