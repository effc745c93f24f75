// Kernels whose counts follow from their source. tests/backends/nvidia/test_derived_counts.py has the arithmetic.
#include <cassert>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

KERNEL axpy(const float* x, float* y, float a, int n) {
  if (int i = INDEX; i < n) y[i] = a * x[i] + y[i];
}

KERNEL grid_stride(const double* x, double* y, size_t n) {
  for (size_t i = INDEX; i < n; i += gridDim.x * blockDim.x) y[i] = x[i] + 1;
}

KERNEL columns(const float* in, float* out, int n) {
  int x = INDEX, y = blockIdx.y * blockDim.y + threadIdx.y;
  out[x * n + y] = in[y * n + x];
}

template <int PITCH> __device__ void through_a_tile(const float* in, float* out) {
  __shared__ float tile[32][PITCH];
  int at = blockIdx.x * 1024 + threadIdx.y * 32 + threadIdx.x;
  tile[threadIdx.y][threadIdx.x] = in[at];
  __syncthreads();
  out[at] = tile[threadIdx.x][threadIdx.y];
}
KERNEL plain_tile(const float* in, float* out) { through_a_tile<32>(in, out); }
KERNEL padded_tile(const float* in, float* out) { through_a_tile<33>(in, out); }

KERNEL product(const float* a, const float* b, float* c, int n) {
  int x = INDEX, y = blockIdx.y * blockDim.y + threadIdx.y;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[y * n + k] * b[k * n + x];
  c[y * n + x] = sum;
}

KERNEL triangle(const float* x, float* y) {
  int i = INDEX;
  float sum = 0;
  for (int j = 0; j < i; ++j) sum = sum * 0.5f + x[j];
  y[i] = sum;
}

KERNEL lower_blocks(float* x, int n) {
  if (blockIdx.x <= blockIdx.y) x[blockIdx.y * n + INDEX] += 1;
}

KERNEL nested(const float* x, float* y, int outer, int inner) {
  float sum = 0;
  for (int i = 0; i < outer; ++i)
    for (int j = 0; j < inner + i; ++j) sum = sum * 0.5f + x[j * 32 + threadIdx.x];
  y[INDEX] = sum;
}

KERNEL square_root(float* x, int n, int square) {
#pragma unroll 1
  for (int i = 0; i < n && i * i < square; ++i) x[i * 32 + threadIdx.x] = 1;
}

KERNEL two_passes(const float* x, float* y, int width) {
  const float* row = x + size_t(blockIdx.x) * width;
  float most = 0, sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) most = fmaxf(most, row[i]);
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += row[i] * most;
  y[INDEX] = sum;
}

KERNEL staged(const float4* x, float* y, int trips) {
  __shared__ float4 stages[3][128];
  float sum = 0;
#pragma unroll 1
  for (int k = 0, stage = 0; k < trips; ++k, stage = stage == 2 ? 0 : stage + 1) {
    __pipeline_memcpy_async(&stages[stage][threadIdx.x], x + (blockIdx.x * trips + k) * 128 + threadIdx.x, 16);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    sum += stages[stage][threadIdx.x].x;
  }
  y[INDEX] = sum;
}

KERNEL tensor_cores(const half* a, const half* b, float* c, int depth) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  for (int k = 0; k < depth; k += 16) {
    load_matrix_sync(left, a + blockIdx.x * 16 * depth + k, depth);
    load_matrix_sync(right, b + k, depth);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(c + blockIdx.x * 256, sum, 16, mem_row_major);
}

KERNEL generic(float* x, int in_shared) {
  __shared__ float own[2048];
  volatile float* either = in_shared ? own : x;
  x[INDEX] = either[threadIdx.x * 2];
}

// Too many pointers for so few registers, so some are spilled.
extern "C" __global__ void __maxnreg__(24) spilled(const float* x, float* y, int trips, int pitch) {
  const float* rows[24];
#pragma unroll
  for (int r = 0; r < 24; ++r) rows[r] = x + r * pitch + threadIdx.x;
  float sum = 0;
#pragma unroll 1
  for (int k = 0; k < trips; ++k)
#pragma unroll
    for (int r = 0; r < 24; ++r) {
      sum += *rows[r];
      asm volatile("add.u64 %0, %0, 128;" : "+l"(rows[r]));
    }
  y[INDEX] = sum;
}

#define CASE(n) case n: for (int k = 0; k <= n % 3; ++k) x[INDEX + 4096 * (n + 16 * k)] = n; asm volatile("// " #n); break;
KERNEL cases(volatile float* x) {
  switch (threadIdx.x % 16) {
    CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) CASE(13)
  }
}

KERNEL maths(float* x, double* y) {
  float a = x[INDEX];
  x[INDEX] = sinf(a) + 1 / a + sqrtf(a) + 3 / (a + 2) + logf(a) + expf(a);
  x[INDEX + 4096] = powf(a, x[INDEX + 8192]);
  double b = y[INDEX];
  y[INDEX] = exp(b) + sqrt(b) + 3 / b;
}

KERNEL asserted(const int* x, int* y) {
  int value = x[INDEX];
  assert(value >= 0);
  y[INDEX] = value;
}

KERNEL column_sums(const float* x, float* sums, int columns) { atomicAdd(&sums[INDEX % columns], x[INDEX]); }

KERNEL indirect(float* x, float (*function)(float)) {
  float value = x[INDEX];
  if (function) value = function(value);
  x[INDEX] = value;
}

KERNEL gather(const float* x, const int* index, float* y) { y[INDEX] = x[index[INDEX]]; }

KERNEL ragged(const float* x, const int* lengths, float* y) {
  float sum = 0;
  for (int k = 0; k < lengths[INDEX]; ++k) sum += x[k];
  y[INDEX] = sum;
}

KERNEL endless(float* x, unsigned seed) {
  for (unsigned state = INDEX; state != seed; state = state * 2 + 2 * (state >> 7)) x[state % 64] += 1;
}

// Each thread stores as many times as a hash of its value says, so the store's lanes add up the hashes.
__device__ __noinline__ int called(int i, int d) { return i * i - d; }
struct Table { int words[8]; short halves[4]; };
#define HASHED(name, value)                                                           \
  KERNEL name(volatile int* out, int d, long long big, float scale, const __grid_constant__ Table table) {\
    int i = INDEX * 7919 - 500000;                                                    \
    [[maybe_unused]] unsigned u = i * 2654435761u;                                    \
    unsigned long long result = (value);                                              \
    int stores = (unsigned(result) ^ unsigned(result >> 32) * 31) * 2654435761u >> 27; \
    _Pragma("unroll 1") for (int k = 0; k < stores; ++k) out[INDEX] = k;              \
  }
HASHED(divide, i / d + 3 * (i % d) + u / d + i / 7 + u % 1000)
HASHED(divide_long, i * big / (big / 3 + d) + i * big % (d + 1ll) + i * big / 1000003)
HASHED(shifts, (u >> (i & 31)) + (i >> (u & 31)) + (u << (d & 31)) + (big >> (u & 63)) + (big << (u & 15)))
HASHED(extremes, min(i, d) + max(u, 77777u * d) + abs(i) + min(i * big, big) + max(min(i + d, 99), -99999))
HASHED(bits, __popc(u) + 3 * __clz(u >> (i & 31)) + __brev(u) + 5 * __ffs(u) + ((u & ~i) ^ (d | u >> 3)))
HASHED(bytes, __byte_perm(u, i, 0x6251) + short(u) + (signed char)(u >> 5) + __umulhi(u, i) + __mulhi(i, u))
HASHED(reals, int(floorf(i * scale)) + int(double(i) * 0.375) + (i * scale > 3) + int(fminf(i, 1000)))
HASHED(lanes, __shfl_xor_sync(~0u, u, 5) + __shfl_down_sync(~0u, i, 3) + __shfl_sync(~0u, i, 2, 8) +
                  __shfl_up_sync(~0u, i, 1) + __ballot_sync(~0u, u & 64))
HASHED(shape, threadIdx.x + 3 * blockDim.x + 5 * gridDim.x + 7 * blockDim.y + 11 * gridDim.y + 13 * gridDim.z)
HASHED(tables, table.words[u % 8] + table.halves[u >> 30] + called(i & 1023, d))
