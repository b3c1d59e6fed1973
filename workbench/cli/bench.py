"""`workbench bench`: each benchmark is a module of `workbench.benchmarks`."""

PACKAGE = "workbench.benchmarks"
COMMANDS = {
    "softmax": "the CPU softmax against torch and ONNX Runtime",
    "gemm": "the exact GEMM and its codec, in each format, against BLAS and torchao",
    "ceilings": "this machine's measured limits, and whether a library beats them",
    "calibration": "how often the harness gives a wrong verdict",
    "lanes": "the time that a large shape_cast and a simulated softmax take",
    "emulator": "the emulator against Triton's interpreter, and its memory at ten times the size",
    "suites": "a sample of a checkout's own tests under `pytest --emulate`, by outcome and cause",
    "tune": "how near the best configuration the tuner comes, and in what time",
    "gpu": "the Triton kernels on a GPU",
}
