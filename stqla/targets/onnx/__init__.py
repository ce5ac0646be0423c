"""ONNX: a step program as a graph of standard operators, and the weights of a file's nodes."""
