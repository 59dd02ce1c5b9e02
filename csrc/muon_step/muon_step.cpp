// A whole step of the trainer's optimizer. _optim/muon.py and _optim/adamw.py define it.
#include <cmath>

#include "common/kernels.h"
#include "common/rows.h"

namespace fastweight {
namespace {

// A row of the table that _ops/muon_step/cpu.py makes. The last two arrays are AdamW's alone.
struct Parameter {
  float* weight;
  const float* gradient;
  float *average, *squares, *step;
  Index rows, columns, group;
};

// For Muon, `beta1` is the momentum.
struct Group {
  double rate, weight_decay, beta1, beta2, epsilon;
};

void muon(const Parameter& p, const Group& group) {
  const Index size = p.rows * p.columns;
  const float share = 1 - group.beta1, kept = 1 - group.rate * group.weight_decay;
  const float rate = group.rate * std::sqrt(std::max(1.0, double(p.rows) / p.columns));
  const Floats direction(size);
  for_lanes(
      size, LANES(j, n) {
        const Vec gradient = load_some(p.gradient + j, n), before = load_some(p.average + j, n);
        const Vec average = before + share * (gradient - before);
        store_some(p.average + j, average, n);
        store_some(direction + j, average + share * (gradient - average), n);
      });
  const Index matrix[] = {reinterpret_cast<Index>(+direction), p.rows, p.columns};
  orthogonalise_all(1, 1, matrix);
  for_lanes(
      size, LANES(j, n) {
        const Vec weight = kept * load_some(p.weight + j, n) - rate * load_some(direction + j, n);
        store_some(p.weight + j, weight, n);
      });
}

void adamw(const Parameter& p, const Group& group) {
  const double step = ++*p.step;
  const float rate = group.rate / (1 - std::pow(group.beta1, step)), epsilon = group.epsilon;
  const float unbiased = 1 / std::sqrt(1 - std::pow(group.beta2, step));
  const float share = 1 - group.beta1, square_share = 1 - group.beta2;
  const float kept = 1 - group.rate * group.weight_decay;
  for_lanes(
      p.rows * p.columns, LANES(j, n) {
        const Vec gradient = load_some(p.gradient + j, n);
        Vec average = load_some(p.average + j, n), squares = load_some(p.squares + j, n);
        average += share * (gradient - average);
        squares += square_share * (gradient * gradient - squares);
        store_some(p.average + j, average, n), store_some(p.squares + j, squares, n);
        const Vec direction = average / (root(squares) * unbiased + epsilon);
        store_some(p.weight + j, kept * load_some(p.weight + j, n) - rate * direction, n);
      });
}

}  // namespace

EXPORT void muon_step(Index threads, Index count, const Parameter* table, const Group* groups) {
  parallel_queue(count, threads, [&](Index i) {
    (table[i].squares ? adamw : muon)(table[i], groups[table[i].group]);
  });
}

}  // namespace fastweight
