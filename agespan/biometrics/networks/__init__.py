"""Matchers as torch modules: loaders for each file format, and the ONNX export."""
