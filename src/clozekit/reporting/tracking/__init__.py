"""Reports runs to TensorBoard, MLflow, Weights & Biases and the `on_event` function."""
