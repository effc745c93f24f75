#include "../bench.cuh"

constexpr int ROWS = 65536, THREADS = 256, ITEMS = 4, COLS = THREADS * ITEMS;

// Divides each row by its mean.
__global__ void mean_scale(const half* in, half* out) {
  __shared__ float partial[THREADS], total;
  int t = threadIdx.x;
  in += blockIdx.x * COLS, out += blockIdx.x * COLS;
  float values[ITEMS], sum = 0;
  for (int i = 0; i < ITEMS; ++i) sum += values[i] = in[i * THREADS + t];
  partial[t] = sum;
  __syncthreads();
  if (t == 0) {
    for (int i = 1; i < THREADS; ++i) sum += partial[i];
    total = sum;
  }
  __syncthreads();
  float scale = __fdividef(COLS, total);
  for (int i = 0; i < ITEMS; ++i) out[i * THREADS + t] = values[i] * scale;
}
int main(int argc, char**) {
  half *in = random_array<half>(ROWS * COLS), *out = random_array<half>(ROWS * COLS);
  return bench(argc, out, ROWS * COLS, [&] { mean_scale<<<ROWS, THREADS>>>(in, out); });
}
