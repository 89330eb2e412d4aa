"""ONNX graphs, written straight from the modules' structure, in float or with Q/DQ."""
