// Where a position lies in its line. _recall/layout.py is the twin of this file.
#pragma once

#include "common/recall.h"

namespace fastweight {

inline void write_layout(const LastBytes& text, float* out) {
  constexpr Index kWidest = 160, kDeepest = 32;
  const Line line = text.line_to(text.end), above = text.line_above(line.start);
  const float column = std::min<Index>(line.stop - line.start, kWidest);
  const float width = std::min<Index>(above.stop - above.start, kWidest);
  *out++ = column / 40, *out++ = width / 40, *out++ = std::tanh((column - width) / 10);
  for (const Line& each : {line, above})
    *out++ = std::min<Index>(each.indented - each.start, kDeepest) / 8.0f;
  const int bracket = text.byte_before(text.bracket);
  for (char each : {'(', '[', '{'}) *out++ = bracket == each;
  for (char each : {'"', '\''}) *out++ = std::count(line.start, line.stop, each) % 2;
  *out++ = text.in_word(), *out++ = line.indented == line.stop;
}

}  // namespace fastweight
