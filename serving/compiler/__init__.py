"""The compiler of ONNX graphs for the CPU. README.md, in this folder, is its design note."""
