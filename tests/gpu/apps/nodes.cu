// Doubles 2^26 floats 20 times, with a graph whose node is added by hand.
__global__ void scale(float* x, float factor) { x[blockIdx.x * blockDim.x + threadIdx.x] *= factor; }

int main() {
  float *x, factor = 2;
  cudaMalloc(&x, sizeof(float) << 26);
  void* arguments[] = {&x, &factor};
  cudaKernelNodeParams kernel = {(void*)scale, dim3(1 << 18), dim3(256), 0, arguments};
  cudaGraph_t graph;
  cudaGraphNode_t node;
  cudaGraphExec_t replay;
  cudaGraphCreate(&graph, 0);
  cudaGraphAddKernelNode(&node, graph, nullptr, 0, &kernel);
  cudaGraphInstantiate(&replay, graph);
  for (int i = 0; i < 20; ++i) cudaGraphLaunch(replay, 0);
  return cudaDeviceSynchronize();
}
