// The kernels that other kernels call. Each is explained where it is defined.
#pragma once

#include "common/recall.h"

namespace fastweight {

EXPORT void add_norm_forward(Index threads, Index is_bfloat16, Index rows, Index size,
                             double probability, Index seed, const float* stream,
                             const void* branch, const float* weight, float* total, void* normed,
                             float* inverse_rms);
EXPORT void add_norm_backward(Index threads, Index is_bfloat16, Index rows, Index size,
                              double probability, Index seed, const float* total,
                              const float* weight, const float* inverse_rms,
                              const float* grad_total, const void* grad_normed, float* grad_stream,
                              void* grad_branch, float* grad_weight);

EXPORT void mixer_forward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                          const void* projected, const float* taps, const float* gate_bias,
                          const bool* resets, const float* history, const float* state, void* out,
                          float* new_history, float* new_state, float* checkpoints);
EXPORT void mixer_backward(Index threads, Index is_bfloat16, Index batch, Index length, Index heads,
                           const void* projected, const float* taps, const float* gate_bias,
                           const bool* resets, const float* history, const float* checkpoints,
                           const void* grad_out, float* grad_history, float* grad_state,
                           void* grad_projected, float* grad_taps, float* grad_gate_bias);

EXPORT void orthogonalise_all(Index threads, Index count, const Index* table);

EXPORT void recall_blend_forward(Index threads, Index spec, Index is_bfloat16, Index rows,
                                 Index vocab, Index size, const float* embedding,
                                 const float* trust, const Token* candidates, const Hit* hits,
                                 const float* summary, void* out);
EXPORT void recall_blend_backward(Index threads, Index spec, Index is_bfloat16, Index rows,
                                  Index vocab, Index size, const float* embedding,
                                  const float* trust, const Token* candidates, const Hit* hits,
                                  const void* grad_out, float* grad_embedding, float* grad_trust);

EXPORT void recall_gate(Index threads, Index spec, Index is_bfloat16, Index rows, Index vocab,
                        double floor, const float* weights, const Token* candidates,
                        const Hit* hits, const float* summary, const Token* recent,
                        const Index* targets, void* values, float* losses, float* grad_weights);

}  // namespace fastweight
