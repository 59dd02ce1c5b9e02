// A causal convolution of each channel that never reaches back past a reset.
// _ops/convolution/portable.py defines it.
//
//   x [B, T, C]    taps [kTaps, C]    bias [C]    resets [B, T]    history [B, kTaps - 1, C]
#include "common/rows.h"

namespace fastweight {
namespace {

constexpr int kTaps = 4;
constexpr int kPast = kTaps - 1;

// The rows of one sequence, where tokens -kPast to -1 lie in its history.
template <class Float>
struct Sequence {
  Float *tokens, *history;
  Index channels;

  Sequence(Float* x, Float* past, Index sequence, Index length, Index width)
      : tokens(x + sequence * length * width),
        history(past + sequence * kPast * width),
        channels(width) {}

  Float* operator[](Index t) const {
    return t < 0 ? history + (kPast + t) * channels : tokens + t * channels;
  }
};

// How many tokens before t belong to its document, as far as the convolution reaches.
int count_visible(const bool* resets, Index t) {
  int back = 0;
  while (back < kPast && (t - back < 0 || !resets[t - back])) ++back;
  return back;
}

}  // namespace

EXPORT void convolution_forward(Index threads, Index batch, Index length, Index channels,
                                const float* x, const float* taps, const float* bias,
                                const bool* resets, const float* history, float* out,
                                float* new_history) {
  parallel_for(batch, threads, [&](Index b) {
    const Sequence in(x, history, b, length, channels);
    for (Index t = 0; t < length; ++t) {
      const int visible = count_visible(resets + b * length, t);
      for_lanes(channels, LANES(j, n) {
        Vec total = load_some(bias + j, n);
        for (int back = 0; back <= visible; ++back)
          total += load_some(taps + (kPast - back) * channels + j, n) *
                   load_some(in[t - back] + j, n);
        store_some(out + (b * length + t) * channels + j, total, n);
      });
    }
    const int visible = count_visible(resets + b * length, length - 1);
    for (int back = 0; back < kPast; ++back) {
      float* slot = new_history + (b * kPast + kPast - 1 - back) * channels;
      if (back <= visible)
        std::copy_n(in[length - 1 - back], channels, slot);
      else
        std::fill_n(slot, channels, 0.0f);
    }
  });
}

// `grad_taps` [B, kTaps, C] and `grad_bias` [B, C] are per sequence, and the caller sums them.
EXPORT void convolution_backward(Index threads, Index batch, Index length, Index channels,
                                 const float* x, const float* taps, const float*,
                                 const bool* resets, const float* history, const float* grad_out,
                                 const float* grad_new_history, float* grad_x, float* grad_taps,
                                 float* grad_bias, float* grad_history) {
  parallel_for(batch, threads, [&](Index b) {
    const Sequence in(x, history, b, length, channels);
    const Sequence grad(grad_x, grad_history, b, length, channels);
    float *own_taps = grad_taps + b * kTaps * channels, *own_bias = grad_bias + b * channels;
    std::fill_n(grad.tokens, length * channels, 0.0f);
    std::fill_n(grad.history, kPast * channels, 0.0f);
    std::fill_n(own_taps, kTaps * channels, 0.0f);
    std::fill_n(own_bias, channels, 0.0f);

    const int kept = std::min(kPast - 1, count_visible(resets + b * length, length - 1));
    for (int back = 0; back <= kept; ++back)
      std::copy_n(grad_new_history + (b * kPast + kPast - 1 - back) * channels, channels,
                  grad[length - 1 - back]);
    for (Index t = 0; t < length; ++t) {
      const int visible = count_visible(resets + b * length, t);
      for_lanes(channels, LANES(j, n) {
        const auto add = [&](float* to, Vec term) { store_some(to, load_some(to, n) + term, n); };
        const Vec upstream = load_some(grad_out + (b * length + t) * channels + j, n);
        add(own_bias + j, upstream);
        for (int back = 0; back <= visible; ++back) {
          const Index tap = (kPast - back) * channels + j;
          add(grad[t - back] + j, upstream * load_some(taps + tap, n));
          add(own_taps + tap, upstream * load_some(in[t - back] + j, n));
        }
      });
    }
  });
}

}  // namespace fastweight
