// What the threads of a pass share: the batch, the packed weights and the sums of their gradients.
#pragma once

#include <deque>
#include <optional>

#include "common/packed_product.h"
#include "common/recall.h"
#include "stack_loss/ordered_sum.h"

namespace fastweight::stack {

// A row of the table that _ops/stack_loss/cpu.py makes. A vector has one column.
struct Parameter {
  const float* value;
  float* gradient;
  Index rows, columns;
};

struct Vector {
  const float* const value;
  const Index size;
  OrderedSum gradient;

  explicit Vector(const Parameter& from)
      : value(from.value), size(from.rows * from.columns), gradient(from.gradient, size) {}
};

// y = x W', for W [outputs, inputs].
struct Linear : Vector {
  const Index outputs, inputs;
  packed::Right forward, backward;

  Linear(const Parameter& from, packed::Arithmetic arithmetic)
      : Vector(from), outputs(from.rows), inputs(from.columns),
        forward(arithmetic, inputs, outputs), backward(arithmetic, outputs, inputs) {}

  void pack_forward() { forward.pack({value, inputs, true}, inputs, outputs); }
  void pack_backward() { backward.pack({value, inputs}, outputs, inputs); }
};

struct Block {
  static constexpr Index kParameters = 8;
  Vector mixer_norm, mlp_norm;
  Linear up, down, project;
  Vector taps, gate_bias;
  Linear out;

  Block(const Parameter* from, packed::Arithmetic arithmetic)
      : mixer_norm(from[0]), mlp_norm(from[1]), up(from[2], arithmetic), down(from[3], arithmetic),
        project(from[4], arithmetic), taps(from[5]), gate_bias(from[6]), out(from[7], arithmetic) {}
};

struct Recall {
  const Parameter trust;
  Linear into;
  Vector gate;

  Recall(const Parameter* from, packed::Arithmetic arithmetic)
      : trust(from[0]), into(from[1], arithmetic), gate(from[2]) {}
};

struct Stack {
  const packed::Arithmetic arithmetic;
  Linear head;  // Its first rows are the embedding.
  Vector norm;
  std::deque<Block> blocks;
  std::optional<Recall> recall;

  Stack(const Parameter* table, Index layers, bool has_recall, packed::Arithmetic products)
      : arithmetic(products), head(table[0], products), norm(table[1]) {
    table += 2;
    for (; layers > 0; --layers, table += Block::kParameters) blocks.emplace_back(table, products);
    if (has_recall) recall.emplace(table, products);
  }

  std::vector<Linear*> matrices() {
    std::vector<Linear*> all = {&head};
    for (Block& each : blocks) all.insert(all.end(), {&each.up, &each.down, &each.project, &each.out});
    if (recall) all.push_back(&recall->into);
    return all;
  }
};

// Its arrays have a row for each token, except for the seeds, of which each norm has one.
struct Batch {
  Index sequences, length, vocab, start_token;
  double dropout, gate_floor;
  const Index *seeds, *tokens, *targets;
  const Token (*candidates)[kCandidates];
  const Hit (*hits)[kCandidates][kSlots];
  const float (*summary)[kSummary];
  const Token (*recent)[kRecent];
  float *losses, *grad_input, *grad_blended;
};

}  // namespace fastweight::stack
