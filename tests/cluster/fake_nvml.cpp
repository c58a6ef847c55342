// NVML for a machine of four GPUs: 0 and 1 are on NUMA node 1 and share an NVLink; 2 and 3 are on node 0.

#include <cstdio>

namespace {

using Device = const int*;
constexpr int kDevices[] = {0, 1, 2, 3};

template <class Value>
int answer(Value* result, Value value) {
  *result = value;
  return 0;
}

int answer_text(char* text, unsigned size, const char* start, int number) {
  return std::snprintf(text, size, "%s%d", start, number) < 0;
}

}  // namespace

extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return answer_text(text, size, "580.", 1); }
int nvmlDeviceGetCount_v2(unsigned* count) { return answer(count, 4U); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) { return answer(device, &kDevices[index]); }
int nvmlDeviceGetName(Device gpu, char* text, unsigned size) {
  return answer_text(text, size, "Model ", *gpu);
}
int nvmlDeviceGetUUID(Device gpu, char* text, unsigned size) {
  return answer_text(text, size, "GPU-a", *gpu);
}
int nvmlDeviceGetMemoryInfo(Device, unsigned long long* total) { return answer(total, 80ULL << 30); }
int nvmlDeviceGetMemoryAffinity(Device gpu, unsigned, unsigned long* nodes, unsigned) {
  return answer(nodes, *gpu < 2 ? 2UL : 1UL);
}
int nvmlDeviceGetP2PStatus(Device a, Device b, int, int* status) {
  return answer(status, *a + *b == 1 ? 0 : 5);
}
int nvmlDeviceGetTopologyCommonAncestor(Device a, Device b, int* level) {
  return answer(level, *a / 2 == *b / 2 ? 10 : 50);
}
}
