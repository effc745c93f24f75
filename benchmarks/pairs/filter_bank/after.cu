#include "../bench.cuh"

constexpr int SIGNALS = 1 << 18, LENGTH = 64, FILTERS = 8, CHANNELS = 8;

// Eight lanes share a signal, and each applies a filter of its own to the first channel.
__global__ void filter_bank(const float* __restrict__ samples, float* __restrict__ out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, signal = i / FILTERS;
  float decay = 0.1f * (1 + i % FILTERS), level = 0;
#pragma unroll 16
  for (int t = 0; t < LENGTH; ++t) level = level * decay + samples[t * SIGNALS + signal];
  out[i] = level;
}
int main(int argc, char**) {
  float* samples = filled<float>(SIGNALS * LENGTH * CHANNELS, [](size_t i) { return noise(i); });
  float* out = random_array<float>(SIGNALS * FILTERS);
  return bench(argc, out, SIGNALS * FILTERS, [&] { filter_bank<<<SIGNALS * FILTERS / 256, 256>>>(samples, out); });
}
