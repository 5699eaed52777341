"""Published models that come in as ONNX, checked and timed against ONNX Runtime and OpenVINO."""
