#include <cuda_bf16.h>

#include "../bench.cuh"

constexpr int ROWS = 32768, COLS = 768, POSITIONS = 1024;

__global__ void add_positions(const __nv_bfloat16* in, const __nv_bfloat16* positions, __nv_bfloat16* out, int cols) {
  int row = blockIdx.x * blockDim.x + threadIdx.x;
  for (int c = 0; c < cols; ++c)
    out[row * cols + c] = float(in[row * cols + c]) + float(positions[row % POSITIONS * cols + c]);
}
int main(int argc, char**) {
  auto *in = random_array<__nv_bfloat16>(ROWS * COLS), *out = random_array<__nv_bfloat16>(ROWS * COLS);
  auto* positions = random_array<__nv_bfloat16>(POSITIONS * COLS);
  return bench(argc, out, ROWS * COLS, [&] { add_positions<<<ROWS / 128, 128>>>(in, positions, out, COLS); });
}
