#include "../bench.cuh"

constexpr int ROWS = 2048, COLS = 16384, THREADS = 1024;

// Subtracts each row's mean.
__global__ void centre_rows(const half* in, half* out, int cols) {
  __shared__ float total;
  int t = threadIdx.x;
  in += blockIdx.x * cols, out += blockIdx.x * cols;
  __shared__ float partial[THREADS / 32];
  float sum = 0;
  for (int c = t; c < cols; c += THREADS) sum += float(in[c]);
  for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (t % 32 == 0) partial[t / 32] = sum;
  __syncthreads();
  if (t < 32) {
    sum = t < THREADS / 32 ? partial[t] : 0;
    for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (t == 0) total = sum;
  }
  __syncthreads();
  float mean = total / cols;
  for (int c = t; c < cols; c += THREADS) out[c] = float(in[c]) - mean + 1;
}
int main(int argc, char**) {
  half *in = random_array<half>(ROWS * COLS), *out = random_array<half>(ROWS * COLS);
  return bench(argc, out, ROWS * COLS, [&] { centre_rows<<<ROWS, THREADS>>>(in, out, COLS); });
}
