#include "../bench.cuh"

constexpr int N = 6144, PITCH = N + 2, ROWS_PER_THREAD = 1, HEIGHT = 8 * ROWS_PER_THREAD;

// One step of Jacobi's method, from a tile with a halo of one cell.
__global__ void jacobi_tile(const float* __restrict__ in, float* __restrict__ out) {
  __shared__ float tile[HEIGHT + 2][34];
  int left = blockIdx.x * 32, top = blockIdx.y * HEIGHT, x = threadIdx.x % 32;
#pragma unroll
  for (int start = 0; start < (HEIGHT + 2) * 34; start += 256) {
    int i = start + threadIdx.x;
    if (i < (HEIGHT + 2) * 34) tile[i / 34][i % 34] = in[(top + i / 34) * PITCH + left + i % 34];
  }
  __syncthreads();
#pragma unroll
  for (int row = 0; row < HEIGHT; row += 8) {
    int y = row + threadIdx.x / 32;
    out[(top + y) * N + left + x] = 0.25f * (tile[y][x + 1] + tile[y + 1][x] + tile[y + 1][x + 2] + tile[y + 2][x + 1]);
  }
}
int main(int argc, char**) {
  float *in = random_array<float>(PITCH * PITCH), *out = random_array<float>(N * N);
  return bench(argc, out, N * N, [&] { jacobi_tile<<<dim3(N / 32, N / HEIGHT), 256>>>(in, out); });
}
