"""Exporting a machine as an ONNX file. docs/export.md describes the file's inputs and outputs.

exporting.py traces the machine and verifies the result, encoding.py applies the encoders to
tracers, and samples.py generates the rows for the verification.
"""
