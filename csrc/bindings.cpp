// The Python module. Each family of operations is bound in a header of its own.
#include "bindings/heads.h"
#include "bindings/inference.h"
#include "bindings/norm_act.h"
#include "bindings/suppression.h"
#include "bindings/task_aligned.h"
#include "build_info.h"

using namespace yolo;

PYBIND11_MODULE(YC_MODULE_NAME, module) {
  const py::module_ torch = py::module_::import("torch");
  torch_names = new TorchNames;
  int index = 0;
  for (const char* name : {"float32", "float16", "bfloat16", "float64"})
    torch_names->floats[index++] = torch.attr(name);

  module.attr("source_hash") = YC_SOURCE_HASH;
  module.attr("architectures") = YC_ARCHITECTURES;
#ifdef YC_WITH_CUDA
  module.def("cuda_versions", [] { return std::pair(cuda_runtime_version(), cuda_driver_version()); });
#else
  module.def("cuda_versions", [] { return std::pair(0, 0); });
#endif

  bind_decode_and_loss(module);
  bind_task_aligned(module);
  bind_suppression(module);
  bind_norm_act(module);
  bind_inference(module);
}
