#include <cuda_pipeline.h>

#include "../bench.cuh"

constexpr int ROWS = 4096, COLS = 1024, OFFSET = 4, PITCH = COLS + 32, WIDTH = 32, STAGES = 4, QUERIES = 64;
constexpr int LANES = WIDTH / 4, HEIGHT = 256 / LANES;

// Scores every row against a query, from tiles that are copied ahead. A row's values follow a header of OFFSET words.
__global__ void row_scores(const float* table, float* scores) {
  __shared__ float4 tiles[STAGES][256];
  int t = threadIdx.x, row = blockIdx.x * HEIGHT + t / LANES;
  const float* from = table + row * PITCH + OFFSET + t % LANES * 4;
  float sum = 0, query = blockIdx.y;
#pragma unroll 4
  for (int k = 0; k < COLS / WIDTH + STAGES; ++k) {
    if (k >= STAGES) {
      __pipeline_wait_prior(STAGES - 1);
      float4 v = tiles[k % STAGES][t];
      sum += (v.x + v.y) * query + v.z * v.w;
    }
    if (k < COLS / WIDTH) __pipeline_memcpy_async(&tiles[k % STAGES][t], from + k * WIDTH, 16);
    __pipeline_commit();
  }
  scores[(blockIdx.y * gridDim.x + blockIdx.x) * 256 + t] = sum;
}
int main(int argc, char**) {
  float* table = filled<float>(ROWS * PITCH, [](size_t i) { return noise(i - OFFSET); });
  const int n = QUERIES * ROWS * LANES;
  float* scores = random_array<float>(n);
  return bench(argc, scores, n, [&] { row_scores<<<dim3(ROWS / HEIGHT, QUERIES), 256>>>(table, scores); });
}
