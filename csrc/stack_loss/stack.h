// What the threads of a pass share: the batch, the packed weights and the sums of their gradients.
#pragma once

#include <deque>
#include <optional>

#include "common/packed_product.h"
#include "common/recall.h"
#include "stack_loss/ordered_sum.h"

namespace fastweight::stack {

// A row of the table that _model/fused_pass.py makes. A vector has one column.
struct Parameter {
  const float* value;
  float* gradient;
  Index rows, columns;
};

struct Options {
  packed::Arithmetic arithmetic;
  bool adds;  // To the gradients that the parameters have.
};

struct Vector {
  const float* const value;
  const Index size;
  OrderedSum gradient;

  Vector(const Parameter& from, Options options)
      : value(from.value),
        size(from.rows * from.columns),
        gradient(from.gradient, size, options.adds) {}
};

// y = x W', for W [outputs, inputs].
class Linear : public Vector {
 public:
  const Index outputs, inputs;

  Linear(const Parameter& from, Options options)
      : Vector(from, options),
        outputs(from.rows),
        inputs(from.columns),
        factors_{{options.arithmetic, inputs, outputs}, {options.arithmetic, outputs, inputs}} {}

  // W' for the forward pass, or W for the backward one. The first thread to ask packs it.
  const packed::Right& factor(bool is_backward) {
    const std::lock_guard lock(packing_[is_backward]);
    packed::Right& right = factors_[is_backward];
    if (right.depth() == 0)
      is_backward ? right.pack({value, inputs}, outputs, inputs)
                  : right.pack({value, inputs, true}, inputs, outputs);
    return right;
  }

 private:
  packed::Right factors_[2];
  std::mutex packing_[2];
};

struct Block {
  static constexpr Index kParameters = 8;
  Vector mixer_norm, mlp_norm;
  Linear up, down, project;
  Vector taps, gate_bias;
  Linear out;

  Block(const Parameter* from, Options options)
      : mixer_norm(from[0], options),
        mlp_norm(from[1], options),
        up(from[2], options),
        down(from[3], options),
        project(from[4], options),
        taps(from[5], options),
        gate_bias(from[6], options),
        out(from[7], options) {}
};

struct Recall {
  const Parameter trust;
  Linear into;
  Vector gate;

  Recall(const Parameter* from, Options options)
      : trust(from[0]), into(from[1], options), gate(from[2], options) {}
};

struct Stack {
  const Options options;
  Linear head;  // Its first rows are the embedding.
  Vector norm;
  std::deque<Block> blocks;
  std::optional<Recall> recall;

  Stack(const Parameter* table, Index layers, bool has_recall, Options chosen)
      : options(chosen), head(table[0], options), norm(table[1], options) {
    table += 2;
    for (; layers > 0; --layers, table += Block::kParameters) blocks.emplace_back(table, options);
    if (has_recall) recall.emplace(table, options);
  }

  // The inputs of recall's matrix: the blend, and then the summary.
  Index blended_width() const { return recall ? recall->into.inputs : 0; }

  std::vector<Linear*> matrices() {
    std::vector<Linear*> all = {&head};
    for (Block& each : blocks)
      all.insert(all.end(), {&each.up, &each.down, &each.project, &each.out});
    if (recall) all.push_back(&recall->into);
    return all;
  }

  Index widest() {
    Index most = 0;
    for (const Linear* each : matrices()) most = std::max({most, each->inputs, each->outputs});
    return most;
  }
};

// Evidence of any spec, since the pass only hands its rows on to recall's kernels.
struct AnyEvidence {
  Index spec;
  const Token* candidates;
  const Hit* hits;
  const float* summary;
  const Token* recent;

  AnyEvidence from(Index row) const {
    AnyEvidence later = *this;
    with_layout(spec, [&](auto layout) {
      const Evidence<decltype(layout)> rows(candidates, hits, summary, recent);
      later = {spec, rows.candidates[row], rows.hits[row][0], rows.summary[row], rows.recent[row]};
    });
    return later;
  }
};

// Its arrays have a row for each token, except for the seeds, of which each norm has one
// under dropout. The gradients are those of `scale` times the loss.
struct Batch {
  Index sequences, length, vocab, start_token;
  double dropout, gate_floor, scale;
  const Index *seeds, *tokens, *targets;
  AnyEvidence evidence;
  float *losses, *grad_input, *grad_blended;
};

}  // namespace fastweight::stack
