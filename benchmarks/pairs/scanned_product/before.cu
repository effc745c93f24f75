#include <mma.h>

#include "../bench.cuh"

using namespace nvcuda::wmma;
constexpr int N = 2048, K = 1024, TILE = 64, PITCH = TILE + 8, TILES = N / TILE;

// Blocks take tiles of a * transpose(b) in turn. The epilogue stores the running sums along each half row.
__global__ void scanned_product(const half* a, const half* b, float* out) {
  __shared__ __align__(32) half as[TILE][PITCH], bs[TILE][PITCH];
  __shared__ __align__(32) float sums[TILE][TILE + 4];
  int t = threadIdx.x, y = t / 64 * 32, x = t / 32 % 2 * 32;
  for (int tile = blockIdx.x; tile < TILES * TILES; tile += gridDim.x) {
    int top = tile / TILES * TILE, left = tile % TILES * TILE;
    fragment<accumulator, 16, 16, 16, float> acc[4];
    for (auto& each : acc) fill_fragment(each, 0);
    for (int k = 0; k < K; k += TILE) {
      for (int i = 0; i < 4; ++i) {
        int r = i * 16 + t / 8, c = t % 8 * 8;
        *(uint4*)&as[r][c] = *(const uint4*)&a[(top + r) * K + k + c];
        *(uint4*)&bs[r][c] = *(const uint4*)&b[(left + r) * K + k + c];
      }
      __syncthreads();
      for (int step = 0; step < TILE; step += 16) {
        fragment<matrix_a, 16, 16, 16, half, row_major> fa[2];
        fragment<matrix_b, 16, 16, 16, half, col_major> fb[2];
        for (int i = 0; i < 2; ++i) load_matrix_sync(fa[i], &as[y + 16 * i][step], PITCH);
        for (int i = 0; i < 2; ++i) load_matrix_sync(fb[i], &bs[x + 16 * i][step], PITCH);
        for (int i = 0; i < 4; ++i) mma_sync(acc[i], fa[i / 2], fb[i % 2], acc[i]);
      }
      __syncthreads();
    }
    for (int i = 0; i < 4; ++i) store_matrix_sync(&sums[y + i / 2 * 16][x + i % 2 * 16], acc[i], TILE + 4, mem_row_major);
    __syncthreads();
    float running = 0;
#pragma unroll 4
    for (int c = t % 2 * 32; c < t % 2 * 32 + 32; ++c) out[(top + t / 2) * N + left + c] = running += sums[t / 2][c];
  }
}
int main(int argc, char**) {
  half *a = random_array<half>(N * K), *b = random_array<half>(N * K);
  float* out = random_array<float>(N * N);
  return bench(argc, out, N * N, [&] { scanned_product<<<64, 128>>>(a, b, out); });
}
