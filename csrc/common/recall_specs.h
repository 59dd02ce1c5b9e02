// The specs of recall that the kernels are compiled for. _recall/spec.py explains their fields.
#pragma once

#include <tuple>

#include "common/recall_contexts.h"

namespace fastweight {

// Stored models have it, so it stays in the list when the default moves on.
struct FirstSpec {
  using Contexts = std::tuple<Ngram<12>, Ngram<6>, Ngram<4>, Ngram<3>, Ngram<2>, Word<12>>;
  static constexpr int kPlaces[] = {12, 12, 12, 12, 12, 16};
  static constexpr int kFromDocument = 16, kFromCorpus = 32, kRecent = 256, kHistory = 2048;
  static constexpr int kBlended = 4, kGateUnits = 32, kKeyBytes = 8, kNearest = 0;
  static constexpr bool kSeesLayout = false, kRecentSamples = false;
};

struct SecondSpec : FirstSpec {
  using Contexts = std::tuple<Ngram<4>, Words, Ngram<2>, Names, Shape>;
  static constexpr int kPlaces[] = {24, 24, 24, 24, 32};
  static constexpr int kFromDocument = 32, kFromCorpus = 80;
  static constexpr int kGateUnits = 64, kKeyBytes = 4, kNearest = 16;
  static constexpr bool kSeesLayout = true, kRecentSamples = true;
};

using Specs = std::tuple<FirstSpec, SecondSpec>;

}  // namespace fastweight
