"""`fastinfer serve`: TensorFlow Serving's API and the Open Inference Protocol.

launch ──▶ worker ──▶ http ──▶ tf_rest, open_inference ──┐
              ├─────▶ tf_grpc ───────────────────────────┼──▶ servable ──▶ batching
              └─────▶ repository: loads the versions ────┘
"""
